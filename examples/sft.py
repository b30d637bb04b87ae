"""Fine-tunes a model with TRL's SFTTrainer, with each pack split across the ranks.

    torchrun --nproc-per-node 8 examples/sft.py --text FOLDER --split 4 --output TRAINED

Each .txt or .md file is a document. Only the line with `context_parallel` is not plain TRL.
"""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from ring_flash_attn.adapters.trainer import context_parallel


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--text", type=Path, required=True, help="a folder of .txt and .md files")
    add("--output", required=True, help="a folder for the trained model")
    add("--tokens", type=int, default=8192, help="the length of a pack")
    add("--split", type=int, help="the ranks that share one pack (default: all)")
    add("--steps", type=int, default=100)
    add("--lr", type=float, default=2e-5)
    args = parser.parse_args(argv)
    files = sorted(path for path in args.text.rglob("*") if path.suffix in (".txt", ".md"))
    if not files:
        parser.error(f"--text is {args.text}, which holds no .txt or .md file")

    data = Dataset.from_dict({"text": [x.read_text("utf-8", errors="replace") for x in files]})
    on_gpu = torch.cuda.is_available()
    config = SFTConfig(
        args.output,
        packing=True,
        packing_strategy="bfd_split",
        max_length=args.tokens,
        per_device_train_batch_size=1,
        max_steps=args.steps,
        learning_rate=args.lr,
        logging_steps=1,
        save_strategy="no",
        bf16=on_gpu,
        use_cpu=not on_gpu,
    )
    trainer = context_parallel(SFTTrainer, size=args.split)(args.model, config, train_dataset=data)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
