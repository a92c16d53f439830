# LeNet-5 (LeCun et al., 1998). `linear:120` infers its inputs, so any image size works.
name: lenet5
input: [N, 1, 32, 32]
layers:
  - conv:6,k5 tanh avgpool:2
  - conv:16,k5 tanh avgpool:2
  - {type: flatten, name: features, expect: {output: [N, 400]}}
  - linear:120 tanh
  - linear:84 tanh
  - linear:10
expect:
  output: [N, 10]
  params: 61706
cases:
  - input: [N, 1, 28, 28]
    expect: {layers: {features: {output: [N, 256]}}}
  - input: [N, 1, 50, 37]
    expect: {layers: {features: {output: [N, 864]}}}
