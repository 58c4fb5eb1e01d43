# axolotl's chat templates, which a file or one of its data sets may name.
keys:
  chat_template:
    choices:
      tokenizer_default|jinja: {}
      chatml: {model.chat_template: chatml}
      llama3:
        model.chat_template: "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
      "*":
        note: >-
          the model's own template takes the place of axolotl's VALUE, so the tokens may differ. For the
          same ones, or if the model has none, give axolotl's Jinja file as model.chat_template.
  chat_template_jinja: model.chat_template
