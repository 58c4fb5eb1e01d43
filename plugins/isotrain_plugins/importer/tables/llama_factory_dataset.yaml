# An entry of LLaMA-Factory's dataset_info.json.
sections: [columns, tags]
keys:
  subset: subset
  split: split
  columns.prompt: columns.instruction
  columns.query: columns.input
  columns.response: columns.output
  columns.history: columns.history
  columns.messages: columns.messages
  columns.system: columns.system
  columns.tools: columns.tools
  columns.images: columns.images
  columns.chosen: columns.chosen
  columns.rejected: columns.rejected
  columns.kto_tag: columns.label
dropped:
  Isotrain works them out from the model and the data: [ranking, ms_hub_url, om_hub_url]
refused:
  Isotrain reads no sound or video.: [columns.videos, columns.audios]
  Isotrain draws no sample of a data set. Set data.limit or weights in the recipe instead.: [num_samples]
  Name the folder's files with data_files in the recipe instead.: [folder]
  Isotrain runs no code that comes with data.: [script_url]
