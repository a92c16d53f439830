- id: convcalc
  name: convcalc
  description: Check the shapes, receptive fields and expectations of network specs.
  entry: convcalc check
  language: python
  files: \.convcalc\.(ya?ml|json)$
  require_serial: true
