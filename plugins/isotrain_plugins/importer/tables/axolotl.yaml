tool: axolotl
marks: [base_model]
start:
  data.parse_special_tokens: true
notes:
  - "Rows come in another order, and an epoch keeps its last, smaller batch."
sections: [special_tokens, fsdp_config, bnb_config_kwargs, trl]
defaults:
  sequence_len: 512
  excess_length_strategy: drop
  micro_batch_size: 1
  save_total_limit: 4
keys:
  base_model: model.name
  revision_of_model: model.revision
  tokenizer_config: model.tokenizer
  model_config: model.config
  overrides_of_model_config: model.config
  reinit_weights: {choices: {"true": {model.pretrained: false}, "false": {}}}
  attn_implementation:
    choices:
      eager: {model.attention: eager}
      "*": {note: "Isotrain chooses the attention kernel, which changes only speed."}
  special_tokens.pad_token: model.pad_token
  special_tokens.eos_token: model.eos_token
  special_tokens.bos_token: &own_token
    note: the tokenizer's own is kept. The tokens differ if that is another.
  special_tokens.unk_token: *own_token
  tokenizer_use_mistral_common:
    choices:
      "true": {note: "the model's Hugging Face tokenizer and template are used, so the tokens may differ."}
      "false": {}
  tokenizer_legacy: {note: "the tokenizer's own setting is kept, so spaces after special tokens may differ."}
  resize_token_embeddings_to_32x:
    choices: {"true": {note: "the embeddings keep their size."}, "false": {}}
  image_size: &image {note: "the model's processor sizes the images, so their tokens differ. See model.image_processor."}
  image_resize_algorithm: *image

  sequence_len: data.seq_len
  excess_length_strategy: {choices: {drop|raise: {data.drop_long: true}, truncate: {}}}
  train_on_inputs: {choices: {"true": {data.train_on_prompts: true}, "false": {}}}
  sample_packing:
    choices:
      "true": {data.pack: true, note: "examples get other neighbours, so an epoch may have a few steps more or less."}
      "false": {}
  curriculum_sampling: {choices: {"true": {data.shuffle: false}, "false": {}}}
  dataset_exact_deduplication:
    choices: {"true": {note: "duplicates stay in the data, though never on both sides of a held-out share."}, "false": {}}

  rl:
    choices:
      dpo: {task.name: dpo}
      ipo: {task.name: dpo, task.loss_type: ipo}
      orpo: {task.name: orpo}
      simpo: {task.name: simpo, task.beta: 0.1, note: "axolotl adds cpo_alpha times the cross-entropy, and Isotrain does not."}
      kto: {task.name: kto, note: "the baseline is taken over the global batch."}
      grpo: {task.name: grpo}
  reward_model: {choices: {"true": {task.name: reward}, "false": {}}}
  num_labels: {choices: {"1": {}}}
  center_rewards_coefficient: {to: task.centering, needs: task.name=reward}
  rl_beta: {to: task.beta, needs: task.name=dpo|kto|orpo|simpo|grpo}
  trl.beta: {to: task.beta, needs: task.name=dpo|kto|orpo|simpo|grpo}
  orpo_alpha: {to: task.beta, needs: task.name=orpo}
  simpo_gamma: {to: task.gamma, needs: task.name=simpo}
  dpo_label_smoothing: {to: task.label_smoothing, needs: task.name=dpo}
  dpo_loss_type: {needs: task.name=dpo, choices: {sigmoid: {}, ipo: {task.loss_type: ipo}}}
  kto_desirable_weight: {to: task.desirable_weight, needs: task.name=kto}
  kto_undesirable_weight: {to: task.undesirable_weight, needs: task.name=kto}
  trl.reward_weights: {to: task.reward_weights, needs: task.name=grpo}
  trl.num_generations: {to: task.num_generations, needs: task.name=grpo}
  trl.max_completion_length: {to: task.max_completion_length, needs: task.name=grpo}
  trl.temperature: {to: task.temperature, needs: task.name=grpo}
  trl.top_p: {to: task.top_p, needs: task.name=grpo}
  trl.top_k: {to: task.top_k, needs: task.name=grpo}
  trl.num_iterations: {to: task.num_iterations, needs: task.name=grpo}
  trl.epsilon: {to: task.epsilon, needs: task.name=grpo}
  trl.epsilon_high: {to: task.epsilon_high, needs: task.name=grpo}
  trl.importance_sampling_level: {to: task.importance_sampling_level, needs: task.name=grpo}
  trl.mask_truncated_completions: {to: task.mask_truncated_completions, needs: task.name=grpo}
  trl.loss_type:
    needs: task.name=grpo
    choices: {dapo: {}, grpo: {task.loss_type: grpo}, dr_grpo: {task.loss_type: dr_grpo}, cispo: {task.loss_type: cispo}}
  trl.scale_rewards: {needs: task.name=grpo, choices: {true|group: {}, false|none: {task.scale_rewards: none}}}
  trl.repetition_penalty: {choices: {1|1.0: {}}}
  trl.multi_objective_aggregation: {choices: {sum_then_normalize: {}}}

  num_epochs: train.epochs
  bf16: {choices: {auto: {}, "true": {train.precision: bf16}, "false": {train.precision: fp32}}}
  float32: {choices: {"true": {train.precision: fp32}, "false": {}}}
  fp16: &fp16 {choices: {"true": {train.precision: fp16}, "false": {}}}
  float16: *fp16
  bfloat16: {choices: {"true": {train.precision: bf16}, "false": {}}}
  gradient_checkpointing: &recompute {choices: {true|offload*: {plugins.recompute.enabled: true}, "false": {}}}
  evals_per_epoch: {to: eval.per_epoch, needs: data.eval, choices: {"0": {}}}
  saves_per_epoch: {to: checkpoint.per_epoch, choices: {"0": {}}}
  early_stopping_patience: {to: plugins.early_stop.patience, needs: data.eval}
  do_causal_lm_eval: {needs: data.eval, choices: {"true": {eval.metrics: [bleu, ter, chrf]}, "false": {}}}
  eval_causal_lm_metrics: {needs: eval.metrics, note: "the recipe scores bleu, ter and chrf. Edit eval.metrics."}
  eval_max_new_tokens: {to: eval.max_tokens, needs: eval.metrics}

  adapter:
    choices:
      lora|qlora: {plugins.lora.enabled: true, run.export: adapter}
  lora_r: {to: plugins.lora.rank, needs: plugins.lora.enabled}
  lora_alpha: {to: plugins.lora.alpha, needs: plugins.lora.enabled}
  lora_dropout: {to: plugins.lora.dropout, needs: plugins.lora.enabled, choices: {0|0.0: {}}}
  lora_modules_to_save: {to: plugins.lora.also_train, needs: plugins.lora.enabled}
  lora_model_dir: {to: plugins.lora.adapter, needs: plugins.lora.enabled}
  peft_use_dora: {to: plugins.lora.dora, needs: plugins.lora.enabled}
  peft_use_rslora: {to: plugins.lora.rslora, needs: plugins.lora.enabled}
  load_in_4bit: {needs: plugins.lora.enabled, choices: {"true": {plugins.nf4.enabled: true}, "false": {}}}
  load_in_8bit: {needs: plugins.lora.enabled, choices: {"true": {plugins.int8.enabled: true}, "false": {}}}
  bnb_config_kwargs.bnb_4bit_quant_type: {choices: {nf4: {}}}
  model_quantization_config: {choices: {Mxfp4Config|FineGrainedFP8Config: {}}}

  tensor_parallel_size: {to: parallel.tensor, choices: {"1": {}}}
  fsdp_version: &sharded {choices: {1|2: {parallel.zero: 3}}}
  fsdp_config.fsdp_version: *sharded
  fsdp_config.auto_wrap_policy: &wrapped {choices: {"*": {parallel.zero: 3}}}
  fsdp_config.fsdp_auto_wrap_policy: *wrapped
  fsdp_config.sharding_strategy: &strategy
    choices: {full_shard|hybrid_shard: {parallel.zero: 3}, shard_grad_op: {parallel.zero: 2}, no_shard: {parallel.zero: 0}}
  fsdp_config.fsdp_sharding_strategy: *strategy
  fsdp_config.reshard_after_forward: &reshard {choices: {"true": {parallel.zero: 3}, "false": {parallel.zero: 2}}}
  fsdp_config.fsdp_reshard_after_forward: *reshard
  fsdp_config.offload_params: &offload {choices: {"true": {parallel.zero: 3, parallel.offload: all}, "false": {}}}
  fsdp_config.fsdp_offload_params: *offload
  fsdp_config.activation_checkpointing: *recompute
  fsdp_config.fsdp_activation_checkpointing: *recompute

  wandb_project: plugins.wandb.project
  wandb_entity: {to: plugins.wandb.entity, needs: plugins.wandb.project}
  wandb_name: {to: plugins.wandb.name, needs: plugins.wandb.project}
  wandb_mode: {to: plugins.wandb.mode, needs: plugins.wandb.project, choices: {disabled: {plugins.wandb.mode: offline}}}
  use_wandb: {choices: {"true": {plugins.wandb.enabled: true}, "false": {}}}
  use_mlflow: {choices: {"true": {plugins.mlflow.enabled: true}, "false": {}}}
  mlflow_tracking_uri: plugins.mlflow.uri
  mlflow_experiment_name: plugins.mlflow.experiment
  mlflow_run_name: {to: plugins.mlflow.name, needs: plugins.mlflow.experiment}
  plugins:
    choices:
      "*.CutCrossEntropyPlugin|*.LigerPlugin|*.KernelsPlugin|*.ExpertParallelPlugin|*.SwanLabPlugin": {}
      "*": {refuse: "VALUE is a plugin of axolotl's that changes the training, and Isotrain has no equal of it."}
dropped:
  they change only speed or memory:
    [liger_*, cut_cross_entropy, chunked_cross_entropy*, flash_*, "*_attention", flex_attn_*, sdpa_varlen,
     lora_*_kernel, fused_attn_kernel, gemma4_hybrid_attn_impl, use_kernels, use_*moe, use_*_kernels,
     experts_implementation, expert_parallel_*, tiled_mlp*, activation_offloading, layer_offloading,
     selective_checkpointing, pad_to_*, batch_flattening, eval_batch_size, eval_sample_packing,
     sample_packing_*, multipack_real_batches, dataset_processes, dataset_num_proc, dataset_keep_in_memory,
     skip_prepare_dataset, experimental_skip_move_to_device, device_map, max_memory, gpu_memory_limit,
     gc_*, use_ray, resources_per_worker, deepcompile, lora_on_cpu, qlora_sharded_model_loading,
     embeddings_skip_upcast, bnb_config_kwargs.*, precompute_ref_log_probs, dpo_use_liger_kernel,
     dpo_padding_free, heads_k_stride, ring_attn_func, tokenizer_use_fast,
     vllm, trl.use_vllm, trl.vllm_mode, trl.vllm_server_*, trl.vllm_enable_sleep_mode, trl.vllm_*sync*,
     trl.use_liger_loss, trl.reward_num_workers, trl.skip_zero_advantage_batches]
  they concern only logs and files:
    [dataset_prepared_path, push_dataset_to_hub, hf_use_auth_token, wandb_*, trackio_*, use_trackio,
     comet_*, use_comet, otel_*, use_otel_metrics, hf_mlflow_*, use_tensorboard, include_tkps, debug,
     strict, eval_table_size, save_first_step, gradio_*, generate_samples, generation_*,
     num_generation_samples, tokenizer_save_jinja_files, trl.log_completions, trl.num_completions_to_print]
  Isotrain works them out from the model and the data:
    [model_type, tokenizer_type, cls_model_config, eot_tokens, lora_fan_in_fan_out, is_*_derived_model,
     quantize_moe_experts, model_quantization_config_kwargs, shuffle_merged_datasets,
     shuffle_before_merging_datasets, total_*_tokens]
  the same command resumes, and a loss that is not finite stops the run:
    [auto_resume_from_checkpoints, loss_watchdog_*]
  axolotl does not read them either:
    [adam_eps, eta_min, full_finetune, base_model_ignore_patterns, torch_dtype]
refused:
  Isotrain streams in an order of its own. Name the corpus under datasets, and set data.stream=true in the recipe.:
    [pretraining_dataset, streaming, streaming_*, pretrain_*]
  Isotrain samples each step's completions from that step's weights.:
    [trl.generation_batch_size, trl.use_data_producer, trl.async_prefetch, trl.prefetch_depth,
     trl.streaming_*, trl.replay_*, trl.reroll_*, trl.vllm_importance_*, trl.off_policy_*]
  Isotrain's reference is the model before training.: [trl.sync_ref_model, trl.ref_model_*]
  Isotrain's own sampler does not have this. Give another in task.sampler.:
    [trl.min_p, trl.generation_kwargs, trl.rollout_func, trl.vllm_guided_*]
  Isotrain has no quantisation-aware training.: [qat, quantization, nvfp4_merge_aware, use_onebitllms]
  Isotrain does not read this quantised format. Name a float model.: [gptq, gptq_*, dsv4_fp4_*]
  Isotrain does not read Llama 4's linearised copies. Name the original model.: [llama4_linearized_experts]
  Isotrain does not have this form of LoRA.: [peft, peft_*, relora*, jagged_restart_*, lora_*_pattern]
  Isotrain does not have this way of training.: [lisa_*, diffusion, llmcompressor, process_reward_model, use_pose, pose_*, ebft]
  Isotrain does not have this schedule.: [lr_quadratic_warmup, cosine_constant_lr_ratio, lr_div_factor]
  Isotrain keeps short examples. Remove them from the data.: [min_sample_len]
  Isotrain takes these from each record's column of that name.: [chat_template_kwargs, trl.chat_template_kwargs]
  axolotl no longer takes this either.: [max_packed_sequence_len]
