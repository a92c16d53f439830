# Padding 1 keeps the size under a 3×3 kernel; the pool then halves it.
name: conv_pool
input: [16, 3, 32, 32]
layers:
  - type: Conv2d(3, 64, 3, padding=1)
    expect: {output: [16, 64, 32, 32]}
  - MaxPool2d(2)
expect:
  output: [16, 64, 16, 16]
  rf: 4
  jump: 2
