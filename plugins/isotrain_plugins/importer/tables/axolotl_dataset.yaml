# An item of axolotl's `datasets`. The preambles are those of Stanford's Alpaca.
sections: [type]
keys:
  type:
    choices:
      alpaca|alpaca:instruct:
        data.prompt_format:
          - "Below is an instruction that describes a task, paired with an input that provides further context. Write a response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
          - "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n### Response:\n"
        note: &space >-
          with a SentencePiece tokenizer, such as Llama 2's, axolotl starts each reply with a space
          that the prompt does not have, and Isotrain does not.
      alpaca:chat:
        data.prompt_format:
          - "SYSTEM: Below is an instruction that describes a task, paired with an input that provides further context. Write a response that appropriately completes the request.\nUSER: {instruction}\n{input}\nASSISTANT:"
          - "SYSTEM: Below is an instruction that describes a task. Write a response that appropriately completes the request.\nUSER: {instruction}\nASSISTANT:"
        note: *space
      alpaca:phi:
        data.prompt_format:
          - "<|system|>\nBelow is an instruction that describes a task, paired with an input that provides further context. Write a response that appropriately completes the request.<|end|>\n<|user|>\n{instruction}<|end|>{input}<|assistant|>"
          - "<|system|>\nBelow is an instruction that describes a task. Write a response that appropriately completes the request.<|end|>\n<|user|>\n{instruction}<|end|>\n<|assistant|>\n"
        note: *space
      completion: {}
      chat_template:
        note: >-
          Isotrain trains all that follows the generation prompt, up to the end of the turn. axolotl
          leaves out what the template adds there, such as an empty <think> block.
      chat_template.default: {kind: pairs}
      chat_template.argilla|chat_template.argilla_chat: {}
      bradley_terry*: {refuse: "for a reward model, Isotrain needs the prompts as messages."}
      stepwise_supervised: {refuse: "Isotrain has no process reward models."}
      "*transform*":
        refuse: >-
          VALUE is a program that rewrites the records, which import does not run. Save the data
          as it leaves that function, name that file in `path`, and remove `type`.
      "*":
        refuse: >-
          VALUE is a program of axolotl's, which import does not run. Isotrain reads alpaca,
          completion, chat_template, chat_template.default and a format of your own.
  name: subset
  split: split
  revision: revision
  ds_type: {to: format, choices: {arrow: {}}}
  field: columns.text
  field_messages: columns.messages
  field_tools: columns.tools
  field_system: columns.system
  field_chosen: columns.chosen
  field_rejected: columns.rejected
  type.field_instruction: columns.instruction
  type.field_input: columns.input
  type.field_output: columns.output
  type.field_system: columns.system
  field_thinking: &thinking {choices: {reasoning_content|reasoning|thinking: {}}}
  template_thinking_key: *thinking
  message_field_training: {choices: {weight|loss_weight|train|loss: {}}}
  roles_to_train: {choices: {assistant|gpt: {}}}
  train_on_eos: {choices: {turn: {}}}
  train_on_eot: {choices: {turn: {}}}
dropped:
  they change only speed or memory: [preprocess_shards]
refused:
  Isotrain keeps every message. Remove them from the data.: [drop_system_message]
  Isotrain runs no code that comes with data.: [trust_remote_code]
  Isotrain has no process reward models.: [step_separator, train_on_last_step_only]
  Isotrain trains whole replies.: [message_field_training_detail, split_thinking]
  "Isotrain takes a part of a Hub data set by its split, as in train[:10%].": [shards, shards_idx]
