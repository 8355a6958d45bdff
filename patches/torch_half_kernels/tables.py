"""The operators that lack a half-precision kernel on some device, under the releases of torch that they are wrapped on.

Each name stands for all its spellings. Those under an old release mostly lack float16 on the CPU. They are called far
more often than the others, so they are wrapped no later than they have to be.
"""

DROPOUTS = "dropout feature_dropout alpha_dropout feature_alpha_dropout"

CONSTRUCTORS = {"<2.4": "eye logspace _VF.range hann_window hamming_window blackman_window kaiser_window"}

SPARSE_PRODUCTS = {
    ">=2.0": """
        _C._sparse._sparse_mm _C._sparse.sparse_sampled_addmm _C._sparse._sparse_addmm
        matmul __matmul__ mm bmm mv addmm addmv spmm dsmm nn.functional.linear
    """
}

# Their results stay float32, as under autocast: a spectrum overflows float16, and a rounded threshold picks others.
STAY_FLOAT32 = {
    ">=2.0": """
        linalg.cholesky linalg.cholesky_ex linalg.cond linalg.det linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh
        linalg.householder_product linalg.inv linalg.inv_ex linalg.ldl_factor linalg.ldl_factor_ex linalg.ldl_solve
        linalg.lstsq linalg.lu linalg.lu_factor linalg.lu_factor_ex linalg.lu_solve linalg.matrix_norm
        linalg.matrix_power linalg.matrix_rank linalg.norm linalg.pinv linalg.qr linalg.slogdet linalg.solve
        linalg.solve_ex linalg.solve_triangular linalg.svd linalg.svdvals linalg.tensorinv linalg.tensorsolve
        linalg.vander
        cholesky cholesky_inverse cholesky_solve det geqrf inverse logdet lu_solve _lu_with_info matrix_power
        nuclear_norm orgqr ormqr pinverse qr slogdet svd triangular_solve

        fft.fft fft.fft2 fft.fftn fft.ifft fft.ifft2 fft.ifftn fft.rfft fft.rfft2 fft.rfftn
        fft.irfft fft.irfft2 fft.irfftn
        fft.hfft fft.hfft2 fft.hfftn fft.ihfft fft.ihfft2 fft.ihfftn stft complex polar view_as_complex

        special.airy_ai special.bessel_j0 special.bessel_j1 special.bessel_y0 special.bessel_y1 special.erfcx
        special.i1 special.i1e special.log_ndtr special.ndtri special.spherical_bessel_j0 special.zeta
        special.modified_bessel_i0 special.modified_bessel_i1 special.modified_bessel_k0 special.modified_bessel_k1
        special.scaled_modified_bessel_k0 special.scaled_modified_bessel_k1
        special.chebyshev_polynomial_t special.chebyshev_polynomial_u special.chebyshev_polynomial_v
        special.chebyshev_polynomial_w special.shifted_chebyshev_polynomial_t special.shifted_chebyshev_polynomial_u
        special.shifted_chebyshev_polynomial_v special.shifted_chebyshev_polynomial_w
        special.hermite_polynomial_h special.hermite_polynomial_he special.laguerre_polynomial_l
        special.legendre_polynomial_p

        _standard_gamma _sample_dirichlet
        cdist pdist quantile nanquantile histc histogram histogramdd
        ctc_loss _C._nn.multi_margin_loss _C._nn.multilabel_margin_loss
    """,
    "<2.3": """
        binary_cross_entropy_with_logits _C._nn.soft_margin_loss kl_div poisson_nll_loss
        cosine_embedding_loss hinge_embedding_loss margin_ranking_loss triplet_margin_loss
        cosine_similarity corrcoef cov cumulative_trapezoid matrix_exp linalg.matrix_exp
    """,
    "<2.4": "_C._nn.binary_cross_entropy",
    "<2.6": "_C._nn.cross_entropy_loss _C._nn.nll_loss_nd _C._nn.mse_loss trace",
}

# Activations come back in the half dtype, as the next layer expects.
COME_BACK = {
    ">=2.0": """
        _C._nn.avg_pool3d _C._nn._upsample_bilinear2d_aa _C._nn._upsample_bicubic2d_aa _C._nn.upsample_bicubic2d
        grid_sampler grid_sampler_2d grid_sampler_3d rrelu lstm
        fake_quantize_per_tensor_affine fake_quantize_per_channel_affine
    """,
    ">=2.13": "_C._nn._upsample_lanczos2d_aa",
    "<2.1": """
        acos acosh asin asinh atan atanh ceil cos cosh digamma erf erfc erfinv exp expm1 floor lgamma log log10 log1p
        log2 round rsqrt sigmoid sin sinh sqrt tan tanh trunc triu tril _C._nn.silu _C._nn.silu_
    """,
    "<2.3": f"""
        nn.functional.linear bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
        layer_norm native_layer_norm group_norm batch_norm instance_norm
        gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
        nn.functional.scaled_dot_product_attention _native_multi_head_attention _transformer_encoder_layer_fwd
        matmul __matmul__ mm bmm mv dot vdot inner addmm addmv addbmm baddbmm einsum tensordot cross
        linalg.multi_dot linalg.cross linalg.vecdot

        relu prelu celu selu threshold hardshrink softmax log_softmax logit sinc i0 polygamma mvlgamma
        _C._nn.gelu _C._nn.glu _C._nn.elu _C._nn.elu_ _C._nn.leaky_relu _C._nn.leaky_relu_ _C._nn.relu6 _C._nn.relu6_
        _C._nn.mish _C._nn.mish_ _C._nn.hardtanh _C._nn.hardtanh_ _C._nn.hardsigmoid _C._nn.hardsigmoid_
        _C._nn.hardswish _C._nn.hardswish_ _C._nn.log_sigmoid _C._nn.softplus _C._nn.softshrink
        special.entr special.i0e special.ndtr special.polygamma
        {DROPOUTS} bernoulli multinomial
        clamp clip clamp_min clamp_max addcmul addcdiv lerp atan2 hypot logaddexp logaddexp2 logsumexp
        cumsum cumprod cummax cummin logcumsumexp aminmax topk kthvalue median nanmedian
        _unique2 unique_dim unique_consecutive

        avg_pool1d max_pool1d max_pool2d max_pool3d max_pool1d_with_indices adaptive_avg_pool1d adaptive_max_pool1d
        _C._nn.avg_pool2d _C._nn.max_pool2d_with_indices _C._nn.max_pool3d_with_indices
        _C._nn.adaptive_avg_pool2d _C._nn.adaptive_avg_pool3d _C._nn.adaptive_max_pool2d
        _C._nn.fractional_max_pool2d _C._nn.fractional_max_pool3d
        _C._nn.upsample_nearest1d _C._nn.upsample_nearest2d _C._nn.upsample_nearest3d
        _C._nn._upsample_nearest_exact1d _C._nn._upsample_nearest_exact2d _C._nn._upsample_nearest_exact3d
        _C._nn.upsample_linear1d _C._nn.upsample_bilinear2d _C._nn.upsample_trilinear3d
    """,
    "<2.6": "_C._nn.pad _C._nn.adaptive_max_pool3d _C._nn.max_unpool2d _C._nn.max_unpool3d isin",
}

# Their results are tuples or hold no floats, so no short edit casts them back.
RETURN_SEVERAL = """
    lstm gru rnn_tanh rnn_relu lstm_cell native_layer_norm _native_multi_head_attention
    cummax cummin aminmax topk kthvalue median nanmedian _unique2 unique_dim unique_consecutive multinomial isin
    max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices fractional_max_pool2d fractional_max_pool3d
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
"""
