"""A converted TFLite file as a program that passes edit: its flatbuffer, weights and quantizers."""
