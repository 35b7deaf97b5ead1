# Mistral Small 4: full training on 64 H100s.
model:
  config: {pretrained_model_name_or_path: mistralai/Mistral-Small-4-119B-2603}
  backend: {fake_balanced_gate: true}
dataset: {seq_len: 4096}
step_scheduler: {global_batch_size: 512, local_batch_size: 2, max_steps: 30}
benchmark: {num_nodes: 8, warmup_steps: 10, peak_tflops: 989}
distributed:
  ep_size: 64
  activation_checkpointing: true
loss_fn: {fp32_upcast: false}
