"""The configuration and weight map of Llama's layout, which many dense decoders share."""

from dataclasses import dataclass

from mlxcel.core import Activation, Checkpoint, Config, Matrix, Packer, PagedKV, Rotary, Weight
from mlxcel.core.checkpoint.gguf_layout import with_decoder_names, with_rotary_halves
from mlxcel.families.blocks.decoder import Attention, GatedMlp, Norm, Transformer
from mlxcel.families.blocks.rotary import rotary_from

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class DenseConfig:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context_length: int
    eps: float
    act: Activation
    tied: bool

    @staticmethod
    def read(config: Config, *, usual_context: int) -> "DenseConfig":
        config.require("hidden_act", *_ACTIVATIONS)
        config.require("num_local_experts", 0)
        config.require("rope_interleaved", False)
        width, heads = config.count("hidden_size"), config.count("num_attention_heads")
        kv_heads = config.count("num_key_value_heads", heads)
        head_dim = config.count("head_dim", width // heads)
        if heads % kv_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of the {heads} query heads")
        if head_dim % 2 or head_dim > 4096:
            raise config.invalid("head_dim", "even, and at most 4096")
        return DenseConfig(
            vocab_size=config.count("vocab_size"),
            width=width,
            mlp_width=config.count("intermediate_size"),
            layers=config.count("num_hidden_layers"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            context_length=config.count("max_position_embeddings", usual_context),
            eps=config.positive("rms_norm_eps", 1e-6),
            act=_ACTIVATIONS[config.get("hidden_act", str, "silu")],
            tied=config.get("tie_word_embeddings", bool, False),
        )


def build_dense(
    checkpoint: Checkpoint,
    packer: Packer,
    c: DenseConfig,
    *,
    head_norms: bool = False,
    rotary_pairs: bool = False,
) -> Transformer:
    """With `head_norms`, each query and key head is normalized before it is rotated.

    With `rotary_pairs`, the checkpoint stores the outputs that rotate together side by side.
    """
    if checkpoint.is_gguf:
        checkpoint = with_decoder_names(checkpoint)

    rotary = rotary_from(checkpoint.config, c.head_dim, c.context_length)
    if divisors := checkpoint.optional("rope_freqs.weight", c.head_dim // 2):  # GGUF's llama3 form
        pairs = zip(rotary.frequencies, divisors.floats().tolist(), strict=True)
        rotary = Rotary(tuple(f / (divisor or 1) for f, divisor in pairs), rotary.scale)

    def ordered(weight: Weight) -> Weight:
        rotated = ".q_proj." in weight.name or ".k_proj." in weight.name
        return with_rotary_halves(weight, c.head_dim) if rotated and rotary_pairs else weight

    def linear(prefix: str, inputs: int, **outputs: int) -> Matrix:
        weights = [checkpoint.weight(f"{prefix}{m}.weight", n, inputs) for m, n in outputs.items()]
        biases = [checkpoint.optional(f"{prefix}{m}.bias", n) for m, n in outputs.items()]
        return packer.pack(*map(ordered, weights), biases=[b and ordered(b) for b in biases])

    def norm(name: str, width: int = c.width) -> Norm:
        return Norm(packer.vector(checkpoint.weight(f"{name}.weight", width)), c.eps)

    def layer(at: str) -> tuple[Attention, GatedMlp]:
        q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
        attention = Attention(
            norm=norm(at + "input_layernorm"),
            qkv=linear(at + "self_attn.", c.width, q_proj=q, k_proj=kv, v_proj=kv),
            out=linear(at + "self_attn.", q, o_proj=c.width),
            heads=c.heads,
            cache=PagedKV(c.kv_heads, c.head_dim),
            rotary=rotary,
            head_norms=[norm(f"{at}self_attn.{x}_norm", c.head_dim) for x in "qk" if head_norms],
        )
        return attention, GatedMlp(
            norm=norm(at + "post_attention_layernorm"),
            gate_up=linear(at + "mlp.", c.width, gate_proj=c.mlp_width, up_proj=c.mlp_width),
            down=linear(at + "mlp.", c.mlp_width, down_proj=c.width),
            act=c.act,
        )

    layers = [layer(f"model.layers.{index}.") for index in range(c.layers)]
    embeddings = linear("model.", c.width, embed_tokens=c.vocab_size)
    tied = c.tied and "lm_head.weight" not in checkpoint.weights  # a stored head always counts
    model = Transformer(
        vocab_size=c.vocab_size,
        width=c.width,
        context_length=c.context_length,
        embeddings=embeddings,
        layers=layers,
        norm=norm("model.norm"),
        head=embeddings if tied else linear("", c.width, lm_head=c.vocab_size),
    )
    checkpoint.refuse_leftovers(["rotary_emb.inv_freq"])
    return model
