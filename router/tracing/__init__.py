"""Optional OpenTelemetry traces. Only `spans` imports OpenTelemetry, and only if tracing is on."""
