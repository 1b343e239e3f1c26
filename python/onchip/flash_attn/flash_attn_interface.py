"""The seven functions again, under the module name by which programs often import them."""

from ._cached import flash_attn_with_kvcache as flash_attn_with_kvcache
from ._training import flash_attn_func as flash_attn_func
from ._training import flash_attn_kvpacked_func as flash_attn_kvpacked_func
from ._training import flash_attn_qkvpacked_func as flash_attn_qkvpacked_func
from ._training import flash_attn_varlen_func as flash_attn_varlen_func
from ._training import flash_attn_varlen_kvpacked_func as flash_attn_varlen_kvpacked_func
from ._training import flash_attn_varlen_qkvpacked_func as flash_attn_varlen_qkvpacked_func
