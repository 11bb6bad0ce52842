"""What plugins build on. docs/plugins.md is the guide."""

from glasshost.arrays import METAL, Buffer, Layout, Place, View
from glasshost.core.cache import cached
from glasshost.core.candidate import GENERIC, SPECIALISED, Candidate, Choice
from glasshost.core.checks import require
from glasshost.core.command_line import Described, Option
from glasshost.core.compiler import RuntimeCompiler, library_build
from glasshost.core.definition import Lazy, OpDefinition, SuitePart
from glasshost.core.device import Absent, Device
from glasshost.core.fields import constant, read, scalar, updated, written
from glasshost.core.frame import Declined, Frame, Launcher, Values
from glasshost.core.gpu import GpuApi, GpuDevice, GpuFleet
from glasshost.core.kernel import (
    Argument,
    ArgumentBlock,
    ArgumentBuffer,
    Constant,
    Kernel,
    Launch,
    Stride,
    Value,
    error_flag,
)
from glasshost.core.matrices import Matrices
from glasshost.core.numpy_step import numpy_recipe
from glasshost.core.op import Op, Shaped, declared
from glasshost.core.plugin import Plugin, VendorPlugin
from glasshost.core.problem import Numerics, PlainProblem, Problem
from glasshost.core.recipe import Recipe, Step
from glasshost.core.runner import Runner
from glasshost.core.subproblem import Subproblem
from glasshost.core.target import Target
from glasshost.core.unified import FunctionalDevice, Slot, UnifiedDevice
from glasshost.errors import CompileError, DeviceError
from glasshost.hookspecs import INTERFACE_VERSION, hookimpl
from glasshost.ops.attention.problem import ATTENTION_FEATURES, AttentionProblem, WriteCacheProblem
from glasshost.ops.gemm.problem import GEMM_FEATURES, GemmProblem, MxProblem
from glasshost.ops.quantize.encoded import Encoded
from glasshost.ops.quantize.formats import MX_FEATURES, QUANTIZED_FEATURES
from glasshost.ops.quantize.problem import DequantizeProblem, QuantizeProblem, ScalingProblem
from glasshost.ops.sparse.problem import (
    GatherProblem,
    GroupedProblem,
    MaskedProblem,
    Pool,
    SegmentedProblem,
    SparseProblem,
)

__all__ = [
    "ATTENTION_FEATURES",
    "GEMM_FEATURES",
    "GENERIC",
    "INTERFACE_VERSION",
    "METAL",
    "MX_FEATURES",
    "QUANTIZED_FEATURES",
    "SPECIALISED",
    "Absent",
    "Argument",
    "ArgumentBlock",
    "ArgumentBuffer",
    "AttentionProblem",
    "Buffer",
    "Candidate",
    "Choice",
    "CompileError",
    "Constant",
    "Declined",
    "DequantizeProblem",
    "Described",
    "Device",
    "DeviceError",
    "Encoded",
    "Frame",
    "FunctionalDevice",
    "GatherProblem",
    "GemmProblem",
    "GpuApi",
    "GpuDevice",
    "GpuFleet",
    "GroupedProblem",
    "Kernel",
    "Launch",
    "Launcher",
    "Layout",
    "Lazy",
    "MaskedProblem",
    "Matrices",
    "MxProblem",
    "Numerics",
    "Op",
    "OpDefinition",
    "Option",
    "Place",
    "PlainProblem",
    "Plugin",
    "Pool",
    "Problem",
    "QuantizeProblem",
    "Recipe",
    "Runner",
    "RuntimeCompiler",
    "ScalingProblem",
    "SegmentedProblem",
    "Shaped",
    "Slot",
    "SparseProblem",
    "Step",
    "Stride",
    "Subproblem",
    "SuitePart",
    "Target",
    "UnifiedDevice",
    "Value",
    "Values",
    "VendorPlugin",
    "View",
    "WriteCacheProblem",
    "cached",
    "constant",
    "declared",
    "error_flag",
    "hookimpl",
    "library_build",
    "numpy_recipe",
    "read",
    "require",
    "scalar",
    "updated",
    "written",
]
