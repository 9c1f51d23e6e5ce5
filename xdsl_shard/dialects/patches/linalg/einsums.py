"""
The loop nests of linalg's named ops, as einsums: `loops:inputs->output`.

A loop that is absent from the output is a reduction. An input with no letters is a scalar. In a
convolution or pooling op, the first input's `h` denotes `h * stride + H * dilation`, and likewise
for `d` and `w`.
"""

CONTRACTIONS = {
    "dot": "k:k,k->",
    "matvec": "mk:mk,k->m",
    "vecmat": "nk:k,kn->n",
    "batch_matvec": "bmk:bmk,bk->bm",
    "batch_vecmat": "bnk:bk,bkn->bn",
    "quantized_matmul": "mnk:mk,kn,,->mn",
    "quantized_batch_matmul": "bmnk:bmk,bkn,,->bmn",
    "mmt4d": "mnkMNK:mkMK,nkNK->mnMN",
    "batch_mmt4d": "bmnkMNK:bmkMK,bnkNK->bmnMN",
}

MATMULS = {
    "matmul": "mnk:mk,kn->mn",
    "batch_matmul": "bmnk:bmk,bkn->bmn",
    "batch_reduce_matmul": "bmnk:bmk,bkn->mn",
}
"""Contractions whose `indexing_maps` may transpose and broadcast their inputs."""

UNSTRIDED_CONVOLUTIONS = {
    "conv_1d": "wW:w,W->w",
    "conv_2d": "hwHW:hw,HW->hw",
    "conv_3d": "dhwDHW:dhw,DHW->dhw",
}
"""Convolutions that have no `strides` or `dilations` property."""

CONVOLUTIONS = {
    "conv_1d_nwc_wcf": "nwfWc:nwc,Wcf->nwf",
    "conv_1d_ncw_fcw": "nfwcW:ncw,fcW->nfw",
    "conv_2d_nhwc_hwcf": "nhwfHWc:nhwc,HWcf->nhwf",
    "conv_2d_nhwc_fhwc": "nhwfHWc:nhwc,fHWc->nhwf",
    "conv_2d_nchw_fchw": "nfhwcHW:nchw,fcHW->nfhw",
    "conv_2d_ngchw_fgchw": "ngfhwcHW:ngchw,fgcHW->ngfhw",
    "conv_2d_ngchw_gfchw": "ngfhwcHW:ngchw,gfcHW->ngfhw",
    "conv_2d_nhwgc_gfhwc": "nhwgfHWc:nhwgc,gfHWc->nhwgf",
    "conv_3d_ndhwc_dhwcf": "ndhwfDHWc:ndhwc,DHWcf->ndhwf",
    "conv_3d_ncdhw_fcdhw": "nfdhwcDHW:ncdhw,fcDHW->nfdhw",
    "depthwise_conv_1d_nwc_wc": "nwcW:nwc,Wc->nwc",
    "depthwise_conv_1d_ncw_cw": "nwcW:ncw,cW->ncw",
    "depthwise_conv_1d_nwc_wcm": "nwcmW:nwc,Wcm->nwcm",
    "depthwise_conv_2d_nhwc_hwc": "nhwcHW:nhwc,HWc->nhwc",
    "depthwise_conv_2d_nchw_chw": "nhwcHW:nchw,cHW->nchw",
    "depthwise_conv_2d_nhwc_hwcm": "nhwcmHW:nhwc,HWcm->nhwcm",
    "depthwise_conv_3d_ndhwc_dhwc": "ndhwDHWc:ndhwc,DHWc->ndhwc",
    "depthwise_conv_3d_ncdhw_cdhw": "ndhwDHWc:ncdhw,cDHW->ncdhw",
    "depthwise_conv_3d_ndhwc_dhwcm": "ndhwmDHWc:ndhwc,DHWcm->ndhwcm",
}
CONVOLUTIONS |= {
    f"{name}_q": CONVOLUTIONS[name].replace("->", ",,->")
    for name in (
        "conv_2d_nhwc_hwcf",
        "conv_2d_nhwc_fhwc",
        "conv_2d_nchw_fchw",
        "conv_2d_ngchw_gfchw",
        "conv_2d_nhwgc_gfhwc",
        "conv_3d_ndhwc_dhwcf",
        "depthwise_conv_2d_nhwc_hwc",
        "depthwise_conv_2d_nhwc_hwcm",
    )
}

POOLINGS = {
    f"pooling_{layout}_{kind}": f"{layout}{window}:{layout},{window}->{layout}"
    for layout, window, kinds in (
        ("nwc", "W", "sum max min max_unsigned min_unsigned"),
        ("ncw", "W", "sum max"),
        ("nhwc", "HW", "sum max min max_unsigned min_unsigned"),
        ("nchw", "HW", "sum max"),
        ("ndhwc", "DHW", "sum max min"),
    )
    for kind in kinds.split()
}

EINSUMS = CONTRACTIONS | MATMULS | UNSTRIDED_CONVOLUTIONS | CONVOLUTIONS | POOLINGS

ELEMENTWISE = (
    *("exp", "log", "abs", "ceil", "floor", "negf", "reciprocal", "round", "sqrt", "rsqrt"),
    *("square", "tanh", "erf", "add", "sub", "mul", "div", "div_unsigned", "max", "min", "powf"),
    "select",
)

FUNCTION_ALIASES = {"sum": "add", "max": "max_signed", "min": "min_signed"}
"""Scalar function names, keyed by the different spelling that op names use."""
