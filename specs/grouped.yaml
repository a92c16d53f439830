# With two groups, each output channel sees one input channel, so the weight is half the size.
name: grouped
input: [1, 2, 4]
vars: {groups: 2, width: 4}
layers:
  - {type: Conv1d, name: conv, out_channels: width, kernel_size: 2, groups: groups}
expect:
  output: [1, 4, 3]
  layers:
    conv: {weights.weight: [4, 1, 2]}
cases:
  - vars: {groups: 1, width: 2}
    expect: {output: [1, 2, 3], layers: {conv: {weights.weight: [2, 2, 2]}}}
  - name: channels must divide by groups
    vars: {width: 3}
    rejected: true
