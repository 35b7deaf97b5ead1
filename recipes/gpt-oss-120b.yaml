# gpt-oss-120b: full training on 64 H100s.
model:
  config: {pretrained_model_name_or_path: openai/gpt-oss-120b}
  backend: {fake_balanced_gate: true}
dataset: {seq_len: 4096}
step_scheduler: {global_batch_size: 512, local_batch_size: 1, max_steps: 30}
benchmark: {num_nodes: 8, warmup_steps: 10, peak_tflops: 989}
distributed:
  ep_size: 64
  activation_checkpointing: false
loss_fn: {fp32_upcast: false}
