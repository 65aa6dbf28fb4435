// The lists that accounting.cpp goes by. Spaces part the names, and * stands for any start or end.
#pragma once

#include <string_view>

namespace moemesh::io {

/// Scales for activations and caches, which we round more finely or not at all; statistics of
/// calibration and training; and the selection bias for image tokens.
inline constexpr std::string_view kHarmlessTensors =
    "*input_scale *input_global_scale *input_zero_point *input_scale_ub *activation_scale "
    "*output_scale *output_zero_point *.k_scale *.v_scale *.q_scale *.kv_scale *.prob_scale "
    "*.k_zero_point *.v_zero_point *._amax *.tokens_per_expert *.inv_freq *.bias_vl "
    "*.exp_probs_b_vl.bias";

// A module of a layer lies outside the MoE block by a word of its name, or by the whole of it.
inline constexpr std::string_view kWordsOfTheBlock = "exp expert routed router";
inline constexpr std::string_view kWordsOfOtherModules =
    "attn attention *norm conv shortconv mamba ssm hc hyper res indexer engram ple nextn mtp";
inline constexpr std::string_view kOtherModules =
    "per_layer_* layer_scalar layer_output_scale inp_gate proj eh_proj e_proj h_proj embed_tokens "
    "shared_head transformer";

inline constexpr std::string_view kQuantMethods =
    "auto-round awq bitsandbytes compressed-tensors fbgemm_fp8 fp8 gptq intel/auto-round modelopt "
    "modelopt_fp4 mxfp4 mxfp8 nvfp4 quark";

inline constexpr std::string_view kReadSettings =
    "quant_method weight_block_size block_structure group_size num_bits symmetric version format "
    "packing_format checkpoint_format desc_act static_groups moe_sparsity_config";

inline constexpr std::string_view kHarmlessSettings =
    // What the tensors' own names, dtypes and shapes show.
    "bits w_bit q_group_size fmt type data_type sym zero_point has_zero_point strategy actorder "
    "scale_fmt scale_dtype zp_dtype pack_dtype expert_dtype store_dtype quant_algo quant_mode "
    "quantization_status sparsity_config super_bits super_group_size export global_quant_config "
    "bnb_4bit_* load_in_* _load_in_* llm_int8_* "
    // Which modules are quantised, and how each is.
    "targets ignore ignored_layers exclude exclude_modules modules_* lm_head dynamic extra_config "
    "regex_config quantized_layers layer_quant_config layer_type_quant_config supported_types "
    "block_name_to_quantize quant_block_list to_quant_block_names "
    // Activations and caches.
    "input_activations attention_input_activations activation_* act_* kv_cache_* static_kv_* "
    "static_attention_* softmax_quant_spec "
    // Calibration.
    "observer observer_kwargs dataset tokenizer damp_* true_sequential model_seqlen batch_size "
    "module_name_preceding_first_block pad_token_id max_input_length cache_block_outputs amp iters "
    "enable_* gradient_accumulate_steps lr minmax_lr nsamples seqlen low_gpu_mem_usage mse "
    // Tools, and their choice of kernels.
    "meta producer provider autoround_version global_compression_ratio model_name_or_path "
    "model_file_base_name backend use_exllama disable_exllama exllama_config use_cuda_fp16 do_fuse "
    "fuse_max_seq_len dequantize run_compressed use_optimized_inference";

/// Those that llama.cpp defines below an architecture. Each row of the table of families says which
/// of them reach its MoE block.
inline constexpr std::string_view kArchitectureKeys =
    "expert_count expert_used_count expert_shared_count expert_feed_forward_length "
    "expert_shared_feed_forward_length expert_chunk_feed_forward_length expert_gating_func "
    "expert_group_count expert_group_used_count expert_group_scale experts_per_group "
    "expert_latent_length expert_weights_norm expert_weights_scale moe_latent_size "
    "moe_every_n_layers interleave_moe_layer_step leading_dense_block_count hash_layer_count "
    "swiglu_clamp swiglu_clamp_exp swiglu_clamp_shexp activation.situ_* feed_forward_length "
    "hidden_activation router_hidden_size router_logit_softcapping "
    // About the rest of the model.
    "attention.* attn_* rope.* ssm.* kda.* wkv.* shortconv.* hyper_connection.* engram.* ple.* "
    "adapters.* classifier* conv* decision.* decoder_* dense_* hrm.* loop.* metis.* mudd.* "
    "posnet.* "
    "selector_* target_* time_* embedding_* final_logit_* vocab_size* norm_before_* block_count "
    "block_size context_length deepstack_mapping n_deepstack_layers features_length logit_scale "
    "full_attention_interval nextn_predict_layers num_loops pooling_type post_norm_epsilon "
    "realtime_delay_tokens rescale_every_n_layers residual_scale skip_loop_final_norm swin_norm "
    "tensor_data_layout token_shift_count use_parallel_residual";

/// Of the keys outside an architecture, llama.cpp changes a block by these alone. Others are notes.
inline constexpr std::string_view kUnsupportedGgufKeys = "prism.* adapter.*";

}  // namespace moemesh::io
