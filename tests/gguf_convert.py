"""Runs llama.cpp's converter on many folders in one process: gguf_convert.py SOURCE FOLDER...

Each gives model.gguf, and fused.gguf with the options that join tensors. The converter knows
tokenizers only by their hashes, so the files get none. A failure gives error.txt. Multi-token
prediction heads are converted only for folders whose names begin with mtp.
"""

import json
import sys
import traceback
from pathlib import Path


def main(source, *folders):
    sys.path[:0] = source, f"{source}/gguf-py"
    import conversion
    import gguf
    from conversion.base import ModelBase, ModelType, TextModel, get_model_architecture

    TextModel.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
    # The files are to be those of published configs, which transformers would first rewrite.
    ModelBase.load_hparams = lambda folder, *args, **options: json.loads(
        (folder / "config.json").read_text()
    )
    for folder in map(Path, folders):
        name = get_model_architecture(ModelBase.load_hparams(folder), ModelType.TEXT)
        kind = conversion.get_model_class(name)
        for each in (*kind.__mro__, *(v for v in vars(kind).values() if isinstance(v, type))):
            if "set_vocab" in vars(each):
                each.set_vocab = TextModel.set_vocab
        kind.no_mtp = not folder.name.startswith("mtp")
        can_fuse = gguf.MODEL_TENSOR.FFN_GATE_UP_EXP in gguf.MODEL_TENSORS[kind.model_arch]
        for file, fuse in ("model.gguf", False), ("fused.gguf", True):
            options = dict(fuse_qkv=fuse, fuse_gate_up_exps=fuse and can_fuse, eager=True)
            try:
                kind(folder, gguf.LlamaFileType.ALL_F32, folder / file, **options).write()
            except Exception:
                (folder / "error.txt").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])
