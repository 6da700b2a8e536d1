"""Computes causal paged attention in plain torch, one request at a time."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadata,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheSpec


@dataclass(frozen=True)
class Span:
    """A span is one request's part of a batch."""

    rows: slice  # its tokens in the flattened batch
    blocks: torch.Tensor  # the cache block of each token of its context
    offsets: torch.Tensor  # and the offset inside that block
    visible: torch.Tensor  # [query, context], the causal mask


@dataclass(frozen=True)
class BatchSpans(AttentionMetadata):
    spans: list[Span]


class SpanBuilder(AttentionMetadataBuilder[BatchSpans]):
    """This does the index arithmetic once a step instead of once a layer."""

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        # vLLM declares this abstract, so it must be written out.
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> BatchSpans:
        batch = common_attn_metadata
        if batch.causal is not True:
            raise NotImplementedError("The CPU engine has only causal attention")
        block_size = self.kv_cache_spec.block_size
        # The "device" lengths: under async speculation the host's are upper bounds.
        bounds = pairwise(batch.query_start_loc[: batch.num_reqs + 1].tolist())
        lengths = batch.seq_lens.tolist()
        spans = []
        for request, (start, end) in enumerate(bounds):
            if start == end:
                continue
            context = torch.arange(lengths[request])
            queries = torch.arange(lengths[request] - (end - start), lengths[request])
            spans.append(
                Span(
                    rows=slice(start, end),
                    blocks=batch.block_table_tensor[request, context // block_size].long(),
                    offsets=context % block_size,
                    visible=context[None, :] <= queries[:, None],
                )
            )
        return BatchSpans(spans)


class TorchAttention(AttentionImpl[BatchSpans]):
    """This works on a cache shaped [block, KV head, offset, key then value]."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        **extras: object,
    ) -> None:
        # Refuse what would otherwise give wrong numbers silently.
        variants = (alibi_slopes, sliding_window, logits_soft_cap, *extras.values())
        if (
            any(variant is not None for variant in variants)
            or attn_type != AttentionType.DECODER
            or kv_cache_dtype != "auto"
        ):
            raise NotImplementedError("The CPU engine has only plain decoder attention")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.kv_cache_dtype = kv_cache_dtype

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        rows = (slot_mapping >= 0).nonzero().flatten()  # a negative slot is padding
        slots = slot_mapping[rows]
        block_size = kv_cache.shape[2]
        entries = torch.cat((key[rows], value[rows]), dim=-1)
        kv_cache[slots // block_size, :, slots % block_size] = entries

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: BatchSpans | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        output.zero_()  # padding rows and dummy runs belong to no span
        if attn_metadata is None:
            return output
        for span in attn_metadata.spans:
            context = kv_cache[span.blocks, :, span.offsets].transpose(0, 1)
            keys, values = context[None].chunk(2, dim=-1)
            attended = scaled_dot_product_attention(
                query[span.rows].transpose(0, 1)[None],
                keys,
                values,
                attn_mask=span.visible,
                scale=self.scale,
                enable_gqa=True,
            )
            output[span.rows] = attended[0].transpose(0, 1)
        return output


class TorchAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # must be a member of vLLM's AttentionBackendEnum

    @staticmethod
    def get_impl_cls() -> type[TorchAttention]:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type[SpanBuilder]:
        return SpanBuilder
