"""Runs the routed experts of vLLM's MoE layers. `_moekit_vllm` switches it on."""
