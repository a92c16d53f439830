# A temporal convolutional network (Bai et al., 2018): residual blocks of two dilated convolutions.
name: tcn
input: [N, 8, 128]
vars: {width: 64, depth: 4, kernel: 3, padding: causal}
blocks:
  level:
    args: [dilation]
    layers:
      - residual:
          - conv:width,k=kernel,d=dilation,p=padding relu
          - conv:width,k=kernel,d=dilation,p=padding relu
      - relu
layers:
  - conv:width,k1,name=embed
  - type: level(2**i)
    for: {i: range(depth)}
expect:
  output: [N, 64, 128]
  rf: 61
  causal: true
cases:
  - name: symmetric padding has the same field, and reads the future
    vars: {padding: same}
    expect: {rf: 61, lookahead: 30, causal: false}
