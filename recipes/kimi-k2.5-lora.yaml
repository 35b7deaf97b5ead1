# Kimi K2.5: LoRA on 128 H100s.
model:
  config: {pretrained_model_name_or_path: moonshotai/Kimi-K2.5}
  backend: {fake_balanced_gate: true}
dataset: {seq_len: 4096}
step_scheduler: {global_batch_size: 512, local_batch_size: 4, max_steps: 30}
benchmark: {num_nodes: 16, warmup_steps: 10, peak_tflops: 989}
distributed:
  ep_size: 32
  pp_size: 4
  pipeline: {pp_schedule: interleaved1f1b, layers_per_stage: 2, round_virtual_stages_to_pp_multiple: down}
  activation_checkpointing: true
loss_fn: {fp32_upcast: false}
peft: {target_modules: ["*"], dim: 32, alpha: 32, moe_rank_scaling: true}
