# Three causal convolutions, each dilated twice as far, see 15 steps of history and no future.
name: causal_tcn
input: [1, 1, 47]
layers:
  - conv:k3,d1/2/4,causal
expect:
  output: [1, 1, 47]
  rf: 15
  lookahead: 0
  causal: true
