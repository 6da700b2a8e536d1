"""What tests and benchmarks both use to drive vLLM and the compiler."""
