tool: LLaMA-Factory
marks: [model, train_dataset]
start:
  schedule.name: constant
  optimizer.weight_decay: 0.01
notes:
  - "Rows come in another order. A chat is one example, where LLaMA-Factory makes one of each reply."
  - "Biases and norms do not decay, and a line feed after a reply's end is not trained."
sections: [peft_config, quant_config, dist_config]
defaults:
  micro_batch_size: 1
  cutoff_len: 2048
  learning_rate: 1.0e-4
  num_train_epochs: 3
  bf16: true
  enable_activation_checkpointing: true
  peft_config.r: 8
  peft_config.lora_alpha: 16
  peft_config.lora_dropout: 0.05
keys:
  model: model.name
  model_class: {choices: {llm: {}}}
  custom_chat_template: model.chat_template
  trust_remote_code:
    choices:
      "true": {model.trust_remote_code: true, note: "training will run any code that ships with the model."}
      "false": {}
  output_dir: run.dir
  seed: train.seed
  cutoff_len: data.seq_len
  learning_rate: optimizer.lr
  num_train_epochs: train.epochs
  max_steps: train.steps
  max_grad_norm: train.clip
  bf16: {choices: {"true": {train.precision: bf16}, "false": {train.precision: fp32}}}
  enable_activation_checkpointing: {choices: {"true": {plugins.recompute.enabled: true}, "false": {}}}
  batching_strategy:
    choices:
      normal|padding_free: {}
      dynamic_*: {refuse: "a batch of so many tokens has no equal. Use normal, and set data.pack in the recipe."}
  save_steps: checkpoint.every
  save_total_limit: checkpoint.keep
  pref_loss: {needs: task.name, choices: {sigmoid: {}}}
  pref_beta: {to: task.beta, needs: task.name}
  pref_ftx: {to: task.sft_weight, needs: task.name}
  dpo_label_smoothing: {to: task.label_smoothing, needs: task.name}
  dist_config.name: {choices: {fsdp*: {parallel.zero: 3}, deepspeed: {}}}
  peft_config.name:
    choices:
      lora: {plugins.lora.enabled: true, run.export: adapter}
      freeze: {refuse: "the layers' numbers are not in the file. Remove peft_config, and set model.freeze in the recipe."}
  peft_config.r: {to: plugins.lora.rank, needs: plugins.lora.enabled}
  peft_config.lora_alpha: {to: plugins.lora.alpha, needs: plugins.lora.enabled}
  peft_config.lora_dropout: {to: plugins.lora.dropout, needs: plugins.lora.enabled}
  peft_config.use_dora: {to: plugins.lora.dora, needs: plugins.lora.enabled}
  peft_config.use_rslora: {to: plugins.lora.rslora, needs: plugins.lora.enabled}
  peft_config.modules_to_save: {to: plugins.lora.also_train, needs: plugins.lora.enabled}
  peft_config.adapter_name_or_path: {to: plugins.lora.adapter, needs: plugins.lora.enabled}
  quant_config.name: {choices: {bnb|auto: {}}}
  quant_config.quantization_bit: {choices: {"4": {plugins.nf4.enabled: true}, "8": {plugins.int8.enabled: true}}}
dropped:
  they change only speed or memory:
    [flash_attn, kernel_config, init_config, dist_config.ep_*, dist_timeout, batching_workers, cp_mode,
     dp_size, mp_*]
  they concern only logs and files: [logging_steps, save_ckpt_as_hf, sample_backend, max_new_tokens]
refused:
  Choose an optimizer and a schedule in the recipe instead.: [optim_config, lr_scheduler_config]
  Set model.freeze in the recipe instead.: [peft_config.freeze_*]
