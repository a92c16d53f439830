# AlexNet v2, as in TF-Slim. The field at pool5 is that of Araujo, Norris and Sim (2019).
name: alexnet
input: [N, 3, 224, 224]
layers:
  - conv:64,k11,s4 relu maxpool:3,s2
  - conv:192,k5,same relu maxpool:3,s2
  - conv:384,k3,same relu
  - conv:384,k3,same relu
  - conv:256,k3,same relu
  - {type: "maxpool:3,s2", name: pool5, expect: {rf: 195, jump: 32, start: -64}}
  - flatten
  - linear:4096 relu dropout
  - linear:4096 relu dropout
  - linear:1000
expect:
  output: [N, 1000]
