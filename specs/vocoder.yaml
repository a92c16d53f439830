# A small causal vocoder with two inputs and two outputs. It reads the samples so far and a mel
# spectrogram with one frame for every 80 samples, and predicts the next sample and the voicing.
name: vocoder
inputs:
  wave: {shape: [N, 1, 1600], rate: 16000}
  mel: {shape: [N, 40, 20], rate: 200}
layers:
  - conv:32,k3,causal,from=mel relu:name=frames
  - conv:1,k1 sigmoid:name=voiced
  - upsample:80,from=frames,name=condition
  - conv:32,k2,causal,from=wave
  - add:from=condition
  - type: conv:32,k2,d=d,causal relu
    for: {d: [2, 4, 8, 16]}
  - conv:256,k1,name=logits
outputs: {audio: logits, voicing: voiced}
expect:
  causal: true
  layers:
    outputs.audio: {output: [N, 256, 1600], rf: 32}
    outputs.voicing: {output: [N, 1, 20]}
cases:
  - name: the voicing reads three frames
    wrt: mel
    expect: {layers: {outputs.voicing: {rf: 3, rf_ms: 15}}}
  - name: a longer clip
    size: {wave: 3200, mel: 40}
    expect: {outputs.audio: [N, 256, 3200]}
  - name: frames that do not cover the samples
    inputs: {mel: [N, 40, 19]}
    rejected: true
