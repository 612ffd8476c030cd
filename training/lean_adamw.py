"""The names of AdamW's two moments in an optimizer's state, which is always fp32."""

MOMENTS = ("exp_avg", "exp_avg_sq")
