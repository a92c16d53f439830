# MobileNet v1 with TensorFlow's padding, at the size for which Araujo, Norris and Sim (2019)
# give its field.
name: mobilenet_v1
input: [N, 3, 321, 321]
blocks:
  separable:
    args: [channels, width, stride=1]
    layers:
      - conv:k3,s=stride,g=channels,tf_same,bias=false bn relu6     # depthwise
      - conv:width,k1,bias=false bn relu6                           # pointwise
layers:
  - conv:32,k3,s2,tf_same,bias=false bn relu6
  - separable(32, 64)
  - separable(64, 128, stride=2)
  - separable(128, 128)
  - separable(128, 256, stride=2)
  - separable(256, 256)
  - separable(256, 512, stride=2)
  - type: separable(512, 512)
    repeat: 5
  - separable(512, 1024, stride=2)
  - type: separable(1024, 1024)
    expect: {rf: 315, jump: 32, start: -157}
  - adaptiveavgpool:1 flatten linear:1000
expect:
  output: [N, 1000]
