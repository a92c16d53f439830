# One WaveNet block (van den Oord et al., 2016): gated causal convolutions, dilated 1 to 512.
name: wavenet
input: [N, 1, 16000]
rate: 16000
vars: {width: 32, depth: 10}
blocks:
  gated:
    args: [dilation]
    layers:
      - residual:
          - branches:
              - conv:width,k2,d=dilation,causal tanh
              - conv:width,k2,d=dilation,causal sigmoid
            merge: mul
          - conv:width,k1
layers:
  - conv:width,k1
  - name: stack
    type: gated(2**i)
    for: {i: range(depth)}
  - relu conv:256,k1
expect:
  output: [N, 256, 16000]
  rf: 1024
  causal: true
