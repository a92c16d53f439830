# ResNet-50 as torchvision builds it: a stage's stride is in its first block's 3×3 convolution.
name: resnet50
input: [N, 3, 224, 224]
blocks:
  bottleneck:
    args: [width, stride, project]
    layers:
      - residual:
          - conv:width,k1,bias=false bn relu
          - conv:width,k3,s=stride,p1,bias=false bn relu
          - conv:4*width,k1,bias=false bn
        shortcut:
          - type: conv:4*width,k1,s=stride,bias=false bn
            if: project
      - relu
layers:
  - conv:64,k7,s2,p3,bias=false bn relu
  - maxpool:3,s2,p1
  - name: layer1
    type: bottleneck(64, stride=1, project=i == 0)
    for: {i: range(3)}
  - name: layer2
    type: bottleneck(128, stride=2 if i == 0 else 1, project=i == 0)
    for: {i: range(4)}
  - name: layer3
    type: bottleneck(256, stride=2 if i == 0 else 1, project=i == 0)
    for: {i: range(6)}
  - name: layer4
    type: bottleneck(512, stride=2 if i == 0 else 1, project=i == 0)
    for: {i: range(3)}
    expect: {output: [N, 2048, 7, 7], rf: 427, jump: 32}
  - adaptiveavgpool:1,name=avgpool flatten linear:1000,name=fc
expect:
  output: [N, 1000]
  params: 25557032
