- id: holdoff-check
  name: holdoff check
  description: Prove that the retry policies in a file end.
  entry: holdoff check
  language: python
  files: (^|/)(holdoff|retry)\.toml$
