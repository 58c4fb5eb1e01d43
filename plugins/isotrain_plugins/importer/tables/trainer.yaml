# What axolotl and LLaMA-Factory both take from transformers' Trainer. table.py gives the form.
keys:
  trust_remote_code:
    choices:
      "true": {model.trust_remote_code: true, note: "training will run any code that ships with the model."}
      "false": {}
  output_dir: run.dir
  seed: train.seed
  learning_rate: optimizer.lr
  weight_decay: {to: optimizer.weight_decay, choices: {0|0.0: {}}}
  adam_epsilon: optimizer.eps
  max_grad_norm: {to: train.clip, choices: {0|0.0: {train.clip: null}}}
  max_steps: {to: train.steps, choices: {-1|0: {}}}
  torch_compile: {choices: {"true": {train.compile: true}, false|auto: {}}}
  save_total_limit: checkpoint.keep
  save_steps:
    to: checkpoint.every
    choices: {"0.*": {note: "a share of the run is dropped. Set checkpoint.every or checkpoint.per_epoch."}}
  save_strategy:
    choices:
      steps|best|false: {}
      epoch: {checkpoint.per_epoch: 1, checkpoint.every: null}
  fsdp:
    listed: true
    choices:
      full_shard|hybrid_shard: {parallel.zero: 3}
      shard_grad_op|hybrid_shard_zero2: {parallel.zero: 2}
      offload: {parallel.offload: all}
      auto_wrap|no_shard: {}
  optimizer: &optimizers
    choices:
      adamw_torch|adamw_torch_fused|adamw_hf|adamw_apex_fused|paged_adamw_32bit: {}
      adamw_8bit|adamw_bnb_8bit|paged_adamw_8bit: {optimizer.name: adamw_8bit}
      adamw_torch_8bit|adamw_torch_4bit|ao_adamw_8bit|ao_adamw_4bit:
        optimizer.name: adamw_8bit
        note: bitsandbytes' 8-bit AdamW takes the place of VALUE, and rounds its state differently.
      sgd: {optimizer.name: sgd}
      muon:
        optimizer.name: muon
        note: Muon's steps are scaled to the size of AdamW's, so check the learning rate.
  optim: *optimizers
  lr_scheduler: &schedules
    choices:
      cosine: {}
      linear: {schedule.name: linear}
      constant|constant_with_warmup: {schedule.name: constant}
  lr_scheduler_type: *schedules
  val_set_size: &held_out
    to: data.eval
    choices:
      0|0.0: {}
      "[1-9]|[1-9][0-9]*": {refuse: "Isotrain holds out a share of the rows. Write one, such as 0.05."}
  val_size: *held_out
  eval_steps:
    needs: data.eval
    to: eval.every
    choices: {"0.*": {note: "a share of the run is dropped. Set eval.every or eval.per_epoch."}}
  eval_strategy: &strategy
    needs: data.eval
    choices: {steps|false: {}, epoch: {eval.per_epoch: 1}}
  evaluation_strategy: *strategy
  load_best_model_at_end:
    needs: data.eval
    choices: {"true": {plugins.keep_best.enabled: true}, "false": {}}
  metric_for_best_model: {choices: {loss|eval_loss: {}}}
  greater_is_better: {choices: {"false": {}}}
  hub_model_id: {note: "nothing is uploaded in training. Use `isotrain export RUN OUT --push REPO`."}
  resume_from_checkpoint:
    choices:
      true|false: {}
      "*": {refuse: "Trainer's checkpoints do not resume here. Name one as the model, to start from its weights."}
dropped:
  they change only speed or memory:
    [tf32, ddp, ddp_*, dataloader_num_workers, dataloader_pin_memory, dataloader_prefetch_factor,
     dataloader_persistent_workers, gradient_checkpointing_kwargs, low_cpu_mem_usage, local_rank,
     torch_compile_*, torch_empty_cache_steps, auto_find_batch_size, accelerator_config,
     remove_unused_columns, fsdp_*, ray_*]
  they concern only logs and files:
    [logging_*, log_level, disable_tqdm, save_only_model, save_safetensors, hub_*, push_to_hub,
     include_*_per_second, use_swanlab, swanlab_*, profiler_*]
  Isotrain orders the rows itself, and spends nothing on padding: [group_by_length]
refused:
  Isotrain has no FP8 training. Remove this to train in bf16.: [fp8, fp8_*]
  Isotrain has no NEFTune.: [neftune_noise_alpha]
  Isotrain has one learning rate for all parameters.: [loraplus_*, embedding_lr*, lr_groups]
  Isotrain does not have this loss.: [use_eaft*, eaft_*, use_dft_loss, use_asft_loss, asft_*, label_smoothing_factor]
  Isotrain's optimizers and schedules do not take these.: [optim_args, optim_target_modules, lr_scheduler_kwargs]
  Isotrain trains on the last, smaller batch too.: [dataloader_drop_last]
