"""The other side of `wide.py`: each job as its library's manual would have it."""

import json
import sys
import time
from pathlib import Path

import transformers as hf

from wide import LENGTH, SMOL


def save_mixture(folder):
    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 64}
    sizes |= {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOL)
    config = hf.Qwen3MoeConfig(vocab_size=len(tokenizer), **sizes)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


class Clock(hf.TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        self.started = time.perf_counter()

    def on_step_end(self, args, state, control, **kwargs):
        seconds = time.perf_counter() - self.started
        Path(args.output_dir, "metrics.jsonl").write_text(json.dumps({"step_seconds": seconds}))


def tokenized(job, tokenizer, record):
    cut = {"truncation": True, "max_length": LENGTH}
    if job in ("classify", "masked"):
        return tokenizer(record["text"], **cut) | {k: record[k] for k in record.keys() & {"label"}}
    if job == "tag":
        encoded = tokenizer(record["tokens"], is_split_into_words=True, **cut)
        words = encoded.word_ids()
        firsts = [None if w == b else w for w, b in zip(words, [None, *words], strict=False)]
        return encoded | {
            "labels": [-100 if w is None else int(record["tags"][w] != "O") for w in firsts]
        }
    if job == "t5":
        return tokenizer(record["prompt"], text_target=record["completion"], **cut)
    prompt, reply = tokenizer([record["prompt"], record["completion"]])["input_ids"]
    reply.append(tokenizer.eos_token_id)
    return {
        "input_ids": (prompt + reply)[:LENGTH],
        "labels": ([-100] * len(prompt) + reply)[:LENGTH],
    }


def with_trainer(job, name, records, settings):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    kind, collator = {
        "classify": ("SequenceClassification", hf.DataCollatorWithPadding),
        "tag": ("TokenClassification", hf.DataCollatorForTokenClassification),
        "masked": ("MaskedLM", hf.DataCollatorForLanguageModeling),
        "t5": ("Seq2SeqLM", hf.DataCollatorForSeq2Seq),
    }.get(job, ("CausalLM", hf.DataCollatorForSeq2Seq))
    model = getattr(hf, f"AutoModelFor{kind}").from_pretrained(name, dtype="float32")
    rows = [dict(tokenized(job, tokenizer, record)) for record in records]
    return hf.Trainer(model, hf.TrainingArguments(**settings), collator(tokenizer), rows, rows)


def with_images(name, records, settings):
    import peft
    from PIL import Image

    processor = hf.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    model = hf.AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=r".*text_model.*_proj"))

    def collate(batch):
        texts = [
            "User:<image>{}\nAssistant: {}".format(*(m["content"] for m in r["messages"]))
            for r in batch
        ]
        images = [[Image.open(record["images"][0])] for record in batch]
        inputs = processor(text=texts, images=images, padding=True, return_tensors="pt")
        return dict(
            inputs, labels=inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        )

    return hf.Trainer(
        model, hf.TrainingArguments(**settings, remove_unused_columns=False), collate, records
    )


def with_sentence_transformers(name, records, settings, mini_batch):
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses

    model = st.SentenceTransformer(name)
    loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=mini_batch)
    arguments = st.SentenceTransformerTrainingArguments(**settings)
    return st.SentenceTransformerTrainer(model, arguments, Dataset.from_list(records), loss=loss)


def with_trl(job, name, records, settings):
    import trl
    from datasets import Dataset

    kind = {"dpo": "DPO", "reward": "Reward"}[job]
    settings |= {"bf16": False, "gradient_checkpointing": False, "max_length": LENGTH}
    arguments = getattr(trl, f"{kind}Config")(**settings, model_init_kwargs={"dtype": "float32"})
    return getattr(trl, f"{kind}Trainer")(
        name, args=arguments, train_dataset=Dataset.from_list(records)
    )


def generate(name, records):
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer([record["prompt"] for record in records], padding=True, return_tensors="pt")
    model = hf.AutoModelForCausalLM.from_pretrained(name)
    print(tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=32, do_sample=False)))


def main(job, name, data, steps, batch, peer, folder):
    records = [json.loads(line) for line in Path(data).read_text().splitlines()]
    settings = {"output_dir": folder, "max_steps": int(steps), "use_cpu": True}
    settings |= {"per_device_train_batch_size": int(batch)}
    settings |= {"train_sampling_strategy": "group_by_length"} if peer == "grouped" else {}
    if job == "generate":
        return generate(name, records)
    if job == "data":
        from datasets import load_dataset

        tokenizer = hf.AutoTokenizer.from_pretrained(name)
        table = load_dataset("json", data_files=data, cache_dir=folder)
        return table.map(lambda rows: tokenizer(rows["prompt"], rows["completion"]), batched=True)
    if job == "embed":
        trainer = with_sentence_transformers(name, records, settings, int(peer))
    elif job in ("dpo", "reward"):
        trainer = with_trl(job, name, records, settings)
    elif job == "images":
        trainer = with_images(name, records, settings)
    else:
        trainer = with_trainer(job, name, records, settings)
    if job == "eval":
        return print(trainer.evaluate())
    trainer.add_callback(Clock())
    trainer.train()
    return trainer.save_model()


if __name__ == "__main__":
    save_mixture(sys.argv[2]) if sys.argv[1] == "save_mixture" else main(*sys.argv[1:])
