# Qwen3.5-35B-A3B: LoRA on 8 H100s.
model:
  config: {pretrained_model_name_or_path: Qwen/Qwen3.5-35B-A3B}
  backend: {fake_balanced_gate: true}
dataset: {seq_len: 4096}
step_scheduler: {global_batch_size: 512, local_batch_size: 4, max_steps: 30}
benchmark: {num_nodes: 1, warmup_steps: 10, peak_tflops: 989}
distributed:
  ep_size: 8
  activation_checkpointing: true
loss_fn: {fp32_upcast: false}
peft: {target_modules: ["*"], dim: 32, alpha: 32, moe_rank_scaling: true}
