tool: LLaMA-Factory
marks: [model_name_or_path]
start:
  data.parse_special_tokens: true
  train.precision: fp32
notes:
  - "Rows come in another order. An example longer than cutoff_len loses its end, and never a part of its prompt."
  - "LLaMA-Factory tokenizes each prompt and reply apart, so a tokenizer that joins them across the seam gives other tokens there."
defaults:
  stage: sft
  finetuning_type: lora
  lora_rank: 8
  dataset_dir: data
  cutoff_len: 2048
  per_device_train_batch_size: 8
  num_train_epochs: 3
  lr_scheduler_type: linear
  pref_beta: 0.1
  save_steps: 500
  save_total_limit: all
  disable_gradient_checkpointing: false
keys:
  model_name_or_path: model.name
  model_revision: {to: model.revision, choices: {main: {}}}
  train_from_scratch: {choices: {"true": {model.pretrained: false}, "false": {}}}
  flash_attn:
    choices:
      disabled: {model.attention: eager}
      "*": {note: "Isotrain chooses the attention kernel, which changes only speed."}
  do_train: {choices: {"true": {}, "false": {refuse: "this file does not train."}}}
  stage:
    choices:
      sft: {}
      pt: {data.pack: true, note: "each text is cut into rows of its own, and does not see the text before it."}
      dpo: {task.name: dpo}
      kto: {task.name: kto, note: "the baseline is taken over the global batch."}
      rm: {task.name: reward}
  pref_loss:
    needs: task.name=dpo
    choices:
      sigmoid: {}
      ipo: {task.loss_type: ipo}
      orpo: {task.name: orpo, note: "the cross-entropy is taken as TRL takes it, over the prompt too."}
      simpo: {task.name: simpo}
  pref_beta: {to: task.beta, needs: task.name=dpo|kto|orpo|simpo}
  pref_ftx: {to: task.sft_weight, choices: {0|0.0: {}}}
  dpo_label_smoothing: {to: task.label_smoothing, needs: task.name=dpo}
  simpo_gamma: {to: task.gamma, needs: task.name=simpo}
  kto_chosen_weight: {to: task.desirable_weight, needs: task.name=kto}
  kto_rejected_weight: {to: task.undesirable_weight, needs: task.name=kto}

  template:
    choices:
      llama3:
        model.chat_template: "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}<|eot_id|>{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
        note: this template has no tools. The model's own may, if you remove model.chat_template.
      chatml|smollm:
        model.chat_template: chatml
        note: &line_feed LLaMA-Factory also trains the line feed after each reply's end, and Isotrain does not.
      default:
        model.chat_template: "{% for m in messages %}{{ {'system': 'System: ', 'user': 'Human: '}.get(m.role, 'Assistant:') + m.content + eos_token + '\\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
        note: *line_feed
      empty|alpaca|vicuna: {refuse: "VALUE is not a model's own. Remove it, and set model.chat_template in the recipe."}
      "*":
        note: >-
          the model's own template takes the place of LLaMA-Factory's VALUE. The tokens may differ in
          the default system message, in tools and in reasoning, and a line feed after a reply's end
          is not trained. A base model needs model.chat_template.
  cutoff_len: data.seq_len
  max_samples: data.limit
  train_on_prompt: {choices: {"true": {data.train_on_prompts: true}, "false": {}}}
  split_special_tokens: {choices: {"true": {data.parse_special_tokens: false}, "false": {}}}
  disable_shuffling: {choices: {"true": {data.shuffle: false}, "false": {}}}
  packing:
    choices:
      "true": {data.pack: true, note: "packed examples never see each other, as with neat_packing."}
      "false": {data.pack: false}
  neat_packing: {choices: {"true": {data.pack: true}, "false": {}}}
  mix_strategy: {choices: {concat: {}}}
  enable_thinking: {choices: {"true": {}}}
  image_max_pixels: &image {note: "the model's processor sizes the images, so their tokens may differ. See model.image_processor."}
  image_min_pixels: *image

  num_train_epochs: train.epochs
  fp16: {choices: {"true": {train.precision: fp16}, "false": {}}}
  bf16: &bf16 {choices: {"true": {train.precision: bf16}, "false": {}}}
  pure_bf16:
    choices: {"true": {train.precision: bf16, note: "Isotrain keeps fp32 copies of the weights that train."}, "false": {}}
  disable_gradient_checkpointing: {choices: {"false": {plugins.recompute.enabled: true}, "true": {}}}
  early_stopping_steps: {to: plugins.early_stop.patience, needs: data.eval}
  predict_with_generate: {needs: data.eval, choices: {"true": {eval.metrics: [bleu, rouge]}, "false": {}}}
  do_predict: {choices: {"true": {refuse: "this file predicts. Use `isotrain generate --file`."}, "false": {}}}

  finetuning_type:
    choices:
      lora: {plugins.lora.enabled: true, run.export: adapter}
      full: {}
      freeze: {refuse: "the layers' numbers are not in the file. Use full, and set model.freeze in the recipe."}
  lora_rank: {to: plugins.lora.rank, needs: plugins.lora.enabled}
  lora_alpha: {to: plugins.lora.alpha, needs: plugins.lora.enabled}
  lora_dropout: {to: plugins.lora.dropout, needs: plugins.lora.enabled, choices: {0|0.0: {}}}
  additional_target: {to: plugins.lora.also_train, needs: plugins.lora.enabled, listed: true}
  use_dora: {to: plugins.lora.dora, needs: plugins.lora.enabled}
  use_rslora: {to: plugins.lora.rslora, needs: plugins.lora.enabled}
  adapter_name_or_path:
    to: plugins.lora.adapter
    choices: {"*,*": {refuse: "Isotrain goes on from one adapter. Merge the others first."}}
  quantization_bit: {choices: {"4": {plugins.nf4.enabled: true}, "8": {plugins.int8.enabled: true}}}
  quantization_method: {choices: {bnb|bitsandbytes: {}}}
  quantization_type: {choices: {nf4: {}}}

  tensor_model_parallel_size: {to: parallel.tensor, choices: {"1": {}}}
  pipeline_model_parallel_size: {to: parallel.pipeline, choices: {"1": {}}}
  use_muon: {choices: {"true": {optimizer.name: muon}, "false": {}}}
  sequence_parallel: {to: parallel.sequence, needs: parallel.tensor}
  use_distributed_optimizer: {choices: {"true": {parallel.zero: 1}, "false": {}}}
  mixed_precision: {choices: {bf16_mixed: {train.precision: bf16}}}
  use_kt:
    choices:
      "true": {note: "the experts stay on the GPUs. If `isotrain plan` finds no room, try parallel.zero=3 parallel.offload=all."}
      "false": {}
  report_to:
    listed: true
    choices:
      wandb: {plugins.wandb.enabled: true}
      mlflow: {plugins.mlflow.enabled: true}
      none|tensorboard: {}
      "*": {note: "nothing is reported to VALUE."}
  run_name: run.name
dropped:
  they change only speed or memory:
    [preprocessing_*, per_device_eval_batch_size, use_fast_tokenizer, use_unsloth*, enable_liger_kernel,
     use_v1_kernels, use_reentrant_gc, gradient_checkpointing, upcast_*, double_quantization, use_kv_cache,
     "*_fusion", overlap_*, expert_model_parallel_size, moe_grouped_gemm, moe_token_dispatcher_type,
     recompute_*, kt_cpu_activation, kt_config, data_shared_file_system, buffer_size]
  they concern only logs and files:
    [plot_loss, overwrite_*, cache_dir, tokenized_path, "*_hub_token", print_param_status, do_eval,
     enable_torch_profiler, export_hf_on_finish, compute_accuracy, eval_on_each_dataset]
  they concern video and sound, which Isotrain refuses in the data: [video_*, audio_*]
  Isotrain works them out from the model and the data: [resize_vocab]
refused:
  Isotrain does not have this optimizer.: ["*galore*", "*apollo*", "*badam*", use_adam_mini]
  Isotrain does not have this form of LoRA.: [pissa_*, oft_*, create_new_adapter]
  Isotrain does not change the model's structure.: [mixture_of_depths, use_llama_pro, shift_attn]
  Set model.freeze in the recipe instead.: [freeze_*]
  Isotrain does not read KTransformers' own weights or adapters.: [kt_*]
  Set this through model.config in the recipe instead.: [rope_scaling, moe_aux_loss_coef]
  Isotrain streams in an order of its own. Remove this, and set data.stream=true in the recipe.: [streaming]
  Isotrain trains every reply, unless the data gives it weight 0.: [mask_history]
  The reference is always the model as it starts.: [ref_model*]
  Set model.chat_template in the recipe instead.: [default_system, tool_format]
  Give each item of data.train a weight in the recipe instead.: [interleave_probs]
  Use packing instead.: [use_packed_sequences]
