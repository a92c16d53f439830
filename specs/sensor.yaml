# Three sensors over five time steps. Data comes as (batch, time, features), and Conv1d wants
# the features first, so transpose: a reshape would give the same shape and scramble the data.
name: sensor
input: [2, 5, 3]
layers:
  - transpose(1, 2)
  - Conv1d(3, 4, kernel_size=3)
expect:
  layout: NLC
  output: [2, 4, 3]
  rf: 3
