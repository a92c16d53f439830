# The 70×70 PatchGAN discriminator of pix2pix (Isola et al., 2017): each output judges one patch.
name: patchgan
input: [N, 3, 256, 256]
layers:
  - conv:64,k4,s2,p1 leakyrelu:0.2
  - conv:128,k4,s2,p1,bias=false bn leakyrelu:0.2
  - conv:256,k4,s2,p1,bias=false bn leakyrelu:0.2
  - conv:512,k4,p1,bias=false bn leakyrelu:0.2
  - conv:1,k4,p1
expect:
  output: [N, 1, 30, 30]
  rf: 70
  jump: 8
