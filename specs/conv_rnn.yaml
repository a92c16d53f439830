# 40 features over 100 frames: a strided convolution, then a bidirectional LSTM.
name: conv_rnn
input: [8, 40, 100]
layers:
  - Conv1d(40, 64, 5, stride=2)
  - transpose(1, 2)                 # the LSTM wants its features last
  - type: LSTM(64, 128, num_layers=2, batch_first=True, bidirectional=True)
    name: lstm
    expect:
      state: {h: [4, 8, 128], c: [4, 8, 128]}   # states never follow batch_first
expect:
  output: [8, 48, 256]
  rf: global
  causal: false
