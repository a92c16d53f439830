# VGG-16 (Simonyan and Zisserman, 2014). The field is that of Araujo, Norris and Sim (2019).
name: vgg16
input: [N, 3, 224, 224]
blocks:
  stage:
    args: [width, convs]
    layers:
      - {type: "conv:width,k3,p1 relu", repeat: convs}
layers:
  - stage(64, 2)
  - maxpool:2,name=pool1
  - stage(128, 2)
  - maxpool:2,name=pool2
  - stage(256, 3)
  - maxpool:2,name=pool3
  - stage(512, 3)
  - maxpool:2,name=pool4
  - stage(512, 3)
  - maxpool:2,name=pool5
  - flatten
  - linear:4096 relu dropout
  - linear:4096 relu dropout
  - linear:1000
expect:
  output: [N, 1000]
  params: 138357544
  layers:
    pool5: {rf: 212, jump: 32, start: -90}
