# The feature encoder of wav2vec 2.0 (Baevski et al., 2020): a 25 ms frame every 20 ms.
name: wav2vec2
input: [N, 1, 16000]
rate: 16000
layers:
  - conv:512,k10,s5,bias=false
  - groupnorm:512               # its statistics span the whole clip, so the field is global
  - gelu
  - type: conv:512,k=kernel,s2,bias=false gelu
    for: {kernel: [3, 3, 3, 3, 2, 2]}
expect:
  output: [N, 512, 49]
  rf: global
  local_rf: 25ms
  jump: 20ms
cases:
  - input: [1, 1, 400]
    expect: {output: [1, 512, 1]}
  - input: [1, 1, 399]
    rejected: true
