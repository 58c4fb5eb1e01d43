# A data set of LLaMA-Factory's v1 trainer.
keys:
  split: {to: split, choices: {train: {}}}
  converter:
    choices:
      alpaca: {data.input_separator: ""}
      sharegpt: {}
      pair: {task.name: dpo}
  size: {note: "Isotrain trains on every record once, where LLaMA-Factory draws so many at random."}
refused:
  Give each item of data.train a weight in the recipe instead.: [weight]
  Isotrain streams in an order of its own. Remove this, and set data.stream=true in the recipe.: [streaming]
