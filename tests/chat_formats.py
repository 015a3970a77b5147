"""Each family's chat format: a template, its tokenizer's markers, and what its models write."""

import dataclasses
import functools

import tokenizers
import torch
import transformers

import templates
import tiny

# Reasoning is a part of the content, and a call is not an answer, as in Mistral's templates.
PARTS = (
    "{{ bos_token }}"
    "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% if not m.tool_calls and not loop.last and loop.nextitem.role != 'user' %}"
    "{{ raise_exception('a result needs a call') }}{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '[THINK]%s[/THINK]' % p.thinking if p.type == 'thinking' else p.text }}"
    "{% endfor %}{% endif %}{% for c in m.tool_calls %}"
    "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
    "{{ eos_token }}{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
    "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
)
# The roles are plain words, and the prompt stops short of the space before an answer.
WORDS = (
    "{{ bos_token }}{% for m in messages %}{{ m.role | title }}: {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\n\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)


@dataclasses.dataclass(frozen=True)
class Format:
    """`answer`, `thought` and `call` are whole replies, with their end tokens."""

    source: str  # a template, or the name of one of TRL's
    special: str  # tokens, with spaces between them. The first is the tokenizer's EOS
    added: str  # those that are not special
    ends: str  # in generation_config.json
    answer: str  # says "High."
    thought: str = ""  # thinks "Moon", and says "High."
    call: str = ""  # calls tide(port="Brest"), after thinking "Moon" if there is a `thought`
    shown_call: str = ""  # the `text` of that reply
    switches: tuple = ()  # template arguments, as pairs

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def model(self, family="llama"):
        """One that is shared, and has this format until the next call."""
        model = _model(family)
        model.tokenizer = _tokenizer(self.source, self.special, self.added)
        model.generation_config = {"eos_token_id": self.ids(self.ends.replace(" ", ""))}
        return model

    def ids(self, text):
        return _tokenizer(self.source, self.special, self.added).encode(text)

    def saying(self, reply, **options):
        """Options that make any model write this reply, where they allow its tokens."""
        script, starts = self.ids(reply), []

        def follow(read, scores):
            starts.append(read.shape[1])
            at = min(starts[-1] - starts[0], len(script) - 1)
            return scores.index_add(1, torch.tensor(script[at : at + 1]), torch.tensor([[1e4]]))

        arguments = dict(self.switches) | options.pop("template_args", {})
        return dict(logits_processor=follow, template_args=arguments, **options)


@functools.cache
def _model(family):
    return tiny.model(family, vocab_size=300, max_position_embeddings=1 << 16, num_hidden_layers=1)


@functools.cache
def _tokenizer(source, special, added):
    """One token for each byte, and one for each marker."""
    if "{" not in source:
        source = (templates.FOLDER / f"{source}.jinja").read_text("utf-8")
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocabulary = {byte: number for number, byte in enumerate(sorted(to_bytes.alphabet()))}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = to_bytes, tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<bos>", *special.split()])
    core.add_tokens(added.split())
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token=special.split()[0], chat_template=source
    )


def _bars(text):
    """Spell DeepSeek's tokens."""
    return text.replace("|", templates.BAR).replace("_", "\u2581")


_JSON = '{"port": "Brest"}'
_ON = (("enable_thinking", True),)
_XML = (
    "<tool_call>\n<function=tide>\n<parameter=port>\nBrest\n</parameter>\n</function>\n</tool_call>"
)
_HERMES = f'<tool_call>\n{{"name": "tide", "arguments": {_JSON}}}\n</tool_call>'
_GEMMA = '<|tool_call>call:tide{port:<|"|>Brest<|"|>}<tool_call|>'
_LFM = "<|tool_call_start|>[tide(port='Brest')]<|tool_call_end|>"
_GLM = "<tool_call>tide<arg_key>port</arg_key><arg_value>Brest</arg_value></tool_call>"
_OLMO = '<function_calls>tide(port="Brest")</function_calls>'
_ANALYSIS = "<|channel|>analysis<|message|>Moon<|end|><|start|>assistant"
_FINAL = "<|channel|>final<|message|>High.<|return|>"
_END = templates.R1_END

QWEN = Format(
    "qwen3_6",
    "<|im_end|> <|im_start|> <|endoftext|> <|vision_start|> <|image_pad|>",
    "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
    "<|im_end|> <|endoftext|>",
    "\n</think>\n\nHigh.<|im_end|>",
    "Moon\n</think>\n\nHigh.<|im_end|>",
    f"Moon\n</think>\n\n{_XML}<|im_end|>",
    _XML,
)
GEMMA = Format(
    "gemma4_v10",
    "<eos> <|turn> <turn|> <|channel> <channel|> <|think|> <|tool> <tool|> <|tool_call> "
    '<tool_call|> <|tool_response> <tool_response|> <|"|> <|image|>',
    "",
    "<eos> <turn|> <|tool_response>",
    "High.<turn|>",
    "<|channel>thought\nMoon\n<channel|>High.<turn|>",
    f"<|channel>thought\nMoon\n<channel|>{_GEMMA}<|tool_response>",
    _GEMMA,
    _ON,
)
HARMONY = Format(
    "gptoss",
    "<|return|> <|endoftext|> <|call|> <|start|> <|end|> <|message|> <|channel|> <|constrain|>",
    "",
    "<|return|> <|endoftext|> <|call|>",
    _FINAL,
    _ANALYSIS + _FINAL,
    f"{_ANALYSIS} to=functions.tide<|channel|>commentary json<|message|>{_JSON}<|call|>",
    f"to=functions.tide {_JSON}",
)
LFM = Format(
    "lfm2_2_5",
    "<|im_end|> <|im_start|> <|tool_list_start|> <|tool_list_end|> <|tool_call_start|> "
    "<|tool_call_end|> <|tool_response_start|> <|tool_response_end|>",
    "<think> </think>",
    "<|im_end|>",
    "High.<|im_end|>",
    "<think>Moon</think>High.<|im_end|>",
    f"<think>Moon</think>{_LFM}<|im_end|>",
    _LFM,
)
DEEPSEEK = Format(
    "deepseekv3_v5",
    _END,
    _bars(
        "<|User|> <|Assistant|> <think> </think> <|tool_calls_begin|> <|tool_calls_end|> "
        "<|tool_call_begin|> <|tool_call_end|> <|tool_sep|> <|tool_output_begin|> "
        "<|tool_output_end|> <|tool_outputs_begin|> <|tool_outputs_end|>"
    ),
    _END,
    f"</think>High.{_END}",
    f"Moon\n</think>High.{_END}",
    switches=(("thinking", True),),
)
GLM = Format(
    "glm4_7",
    "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
    "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response> <arg_key> "
    "</arg_key> <arg_value> </arg_value>",
    "<|endoftext|> <|user|> <|observation|>",
    "</think>High.<|user|>",
    "Moon</think>High.<|user|>",
    f"Moon</think>{_GLM}<|observation|>",
    _GLM,
)
MISTRAL = Format(
    PARTS,
    "</s> [INST] [/INST] [THINK] [/THINK] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] "
    "[AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [IMG]",
    "",
    "</s>",
    "High.</s>",
    "[THINK]Moon[/THINK]High.</s>",
    f"[THINK]Moon[/THINK][TOOL_CALLS]tide[ARGS]{_JSON}</s>",
    f"[TOOL_CALLS]tide[ARGS]{_JSON}",
)
OLMO = Format(
    "olmo3_instruct",
    "<|endoftext|> <|im_start|> <|im_end|>",
    "<functions> </functions> <function_calls> </function_calls>",
    "<|im_end|> <|endoftext|>",
    "High.<|endoftext|>",
    call=f"{_OLMO}<|endoftext|>",
    shown_call=_OLMO,
)
FORMATS = {
    "Qwen3.6": QWEN,
    "Qwen3": QWEN.but(
        source="qwen3",
        answer=f"<think>\n{QWEN.answer}",
        thought=f"<think>\n{QWEN.thought}",
        call=f"<think>\nMoon\n</think>\n\n{_HERMES}<|im_end|>",
        shown_call=_HERMES,
        switches=_ON,
    ),
    "Gemma 4": GEMMA,
    "Gemma 4, not thinking": GEMMA.but(thought="", call=f"{_GEMMA}<|tool_response>", switches=()),
    "Gemma 4, an early template": GEMMA.but(source="gemma4"),
    "gpt-oss": HARMONY,
    "LFM2.5": LFM,
    "DeepSeek V3.1": DEEPSEEK,
    "DeepSeek V2": Format(WORDS, _END, "", _END, f" High.{_END}"),
    "GLM-4.7": GLM,
    "Ministral 3": MISTRAL,
    "OLMo 3": OLMO,
    "OLMo 3 Think": OLMO.but(
        source="olmo3_think",
        answer="</think>High.<|endoftext|>",
        thought="Moon\n</think>\n\nHigh.<|endoftext|>",
        call="",
    ),
}
