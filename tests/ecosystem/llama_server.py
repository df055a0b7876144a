"""llama.cpp's HTTP server on loopback, with the default local model, until standard input ends."""

import os
import sys

import xllamacpp

from olane.plugins.models.local._fetch import fetch
from olane.plugins.models.local._model import DEFAULT

# llama.cpp learns the form of a call from the chat template, and Granite 3.3's has none in it.
TEMPLATE = r"""
{%- for message in messages %}
{{- '<|start_of_role|>' + message.role + '<|end_of_role|>' + (message.content or '') }}
{%- if loop.first and tools %}
{{- '\nWhen a tool is needed, respond only with <|tool_call|> and a JSON list of the tools used.' }}
{{- '<|end_of_text|>\n<|start_of_role|>available_tools<|end_of_role|>' + tools | tojson }}
{%- endif %}
{%- if message.tool_calls %}
{{- '<|tool_call|>[' }}
{%- for each in message.tool_calls %}
{{- '{"name": "' + each.function.name + '", "arguments": ' }}
{{- each.function.arguments | tojson }}{{ '}' if loop.last else '}, ' }}
{%- endfor %}
{{- ']' }}
{%- endif %}
{{- '<|end_of_text|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_of_role|>assistant<|end_of_role|>' }}{% endif %}
""".strip()

if __name__ == "__main__":
    os.nice(19)
    params = xllamacpp.CommonParams()
    params.model.path = str(fetch(DEFAULT))
    params.hostnames, params.port, params.ui = ["127.0.0.1"], 0, False
    params.n_ctx, params.n_parallel = 2048, 1
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = max(1, os.cpu_count() // 2)
    params.use_jinja, params.chat_template = True, TEMPLATE
    params.sampling.temp = 0
    server = xllamacpp.Server(params)
    print(server.listening_address, flush=True)
    sys.stdin.read()
    os._exit(0)
