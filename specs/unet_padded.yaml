# A U-Net that keeps its size. `--set bilinear=true` swaps the transposed convolutions for resizes.
name: unet_padded
input: [N, 3, 256, 256]
vars: {bilinear: false}
blocks:
  double:
    args: [width]
    layers:
      - conv:width,k3,p1 relu conv:width,k3,p1 relu
  down:
    args: [width]
    layers:
      - maxpool:2
      - double(width)
  up:
    args: [width]
    inputs: [below, skip]
    layers:
      - {type: "convtranspose:width,k2,s2", if: not bilinear}
      - {type: "upsample:2,bilinear", if: bilinear}
      - {type: cat, from: [skip, -1]}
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
  output: [N, 2, 256, 256]
  rf: 204
  rf_min: 188
  jump: 1
cases:
  - vars: {bilinear: true}
    expect: {rf: 236, rf_min: 220}
  - name: sides must be multiples of 16
    input: [N, 3, 350, 525]
    rejected: true
