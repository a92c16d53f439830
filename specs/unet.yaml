# The original U-Net (Ronneberger et al., 2015). Nothing is padded, so each skip is cropped.
name: unet
input: [N, 1, 572, 572]
blocks:
  double:
    args: [width]
    layers:
      - conv:width,k3 relu conv:width,k3 relu
  down:
    args: [width]
    layers:
      - maxpool:2
      - double(width)
  up:
    args: [width]
    inputs: [below, skip]
    layers:
      - convtranspose:width,k2,s2,name=grown
      - {type: crop_like, from: [skip, grown]}
      - {type: cat, from: [-1, grown]}
      - double(width)
layers:
  - {name: enc1, type: double(64)}
  - {name: enc2, type: down(128)}
  - {name: enc3, type: down(256)}
  - {name: enc4, type: down(512)}
  - {name: bottom, type: down(1024)}
  - {name: dec4, type: up(512), from: [-1, enc4]}
  - {name: dec3, type: up(256), from: [-1, enc3]}
  - {name: dec2, type: up(128), from: [-1, enc2]}
  - {name: dec1, type: up(64), from: [-1, enc1]}
  - conv:2,k1,name=head
expect:
  output: [N, 2, 388, 388]
  rf: 204           # the span depends on the output's place in a period of 16
  rf_min: 188
  jump: 1
cases:
  - input: [N, 1, 188, 188]
    expect: {output: [N, 2, 4, 4]}
  - input: [N, 1, 187, 187]
    rejected: true
