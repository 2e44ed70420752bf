"""Figures of the DBCM paper: its revised protocol, with settings tuned for each cell."""

METHODS = ("frozen", "tafas", "petsa", "dbcm")
MSE = {
    ("DLinear", "ETTh1", 96): (0.451, 0.4425, 0.44, 0.4318),
    ("DLinear", "ETTh1", 192): (0.5042, 0.4946, 0.4943, 0.4835),
    ("DLinear", "ETTh1", 336): (0.5508, 0.5454, 0.5455, 0.5373),
    ("DLinear", "ETTh1", 720): (0.7019, 0.6713, 0.6617, 0.6487),
    ("DLinear", "ETTh2", 96): (0.2294, 0.2274, 0.228, 0.2268),
    ("DLinear", "ETTh2", 192): (0.2835, 0.2793, 0.284, 0.2794),
    ("DLinear", "ETTh2", 336): (0.325, 0.3174, 0.3185, 0.3152),
    ("DLinear", "ETTh2", 720): (0.4149, 0.3913, 0.3878, 0.382),
    ("DLinear", "Exchange", 96): (0.0811, 0.0789, 0.0793, 0.0789),
    ("DLinear", "Exchange", 192): (0.1708, 0.1643, 0.1641, 0.1626),
    ("DLinear", "Exchange", 336): (0.3205, 0.2883, 0.2931, 0.2642),
    ("DLinear", "Exchange", 720): (0.8383, 0.8309, 0.8109, 0.7066),
    ("PatchTST", "ETTh1", 96): (0.4294, 0.4232, 0.4255, 0.4194),
    ("PatchTST", "ETTh2", 96): (0.2309, 0.2298, 0.2308, 0.2291),
    ("PatchTST", "Exchange", 96): (0.0846, 0.0811, 0.0839, 0.0806),
    ("chronos-2", "ETTh1", 96): (0.4904, 0.4643, 0.4687, 0.454),
    ("chronos-2", "ETTh2", 96): (0.2485, 0.2408, 0.2419, 0.2385),
    ("iTransformer", "ETTh1", 96): (0.4349, 0.4308, 0.4284, 0.4228),
    ("iTransformer", "ETTh2", 96): (0.243, 0.2406, 0.2403, 0.2388),
    ("iTransformer", "Exchange", 96): (0.0916, 0.0883, 0.0879, 0.0858),
    ("ols", "ETTh1", 96): (0.4511, 0.442, 0.4436, 0.4321),
    ("ols", "ETTh1", 192): (0.5044, 0.4923, 0.504, 0.4836),
    ("ols", "ETTh1", 336): (0.551, 0.5415, 0.5505, 0.5383),
    ("ols", "ETTh1", 720): (0.6996, 0.6654, 0.6728, 0.6514),
    ("ols", "ETTh2", 96): (0.2305, 0.2283, 0.2286, 0.2279),
    ("ols", "ETTh2", 192): (0.2838, 0.2817, 0.2822, 0.2802),
    ("ols", "ETTh2", 336): (0.3257, 0.3186, 0.3251, 0.3157),
    ("ols", "ETTh2", 720): (0.4164, 0.3902, 0.3883, 0.3831),
    ("ols", "Exchange", 96): (0.0814, 0.0795, 0.0808, 0.0793),
    ("ols", "Exchange", 192): (0.1723, 0.164, 0.17, 0.1631),
    ("ols", "Exchange", 336): (0.3226, 0.2851, 0.2876, 0.2613),
    ("ols", "Exchange", 720): (0.836, 0.6485, 0.8114, 0.5439),
}
DBCM_GAIN_ON_OLS = {
    "ETTm1": {96: 7.8, 192: 8.6, 336: 10.7, 720: 10.2},
    "ETTm2": {96: 1.1, 192: 0.8, 336: 1.4, 720: 3.3},
    "Weather": {96: 9.8, 192: 8.6, 336: 7.6, 720: 6.8},
}


def published_mse(base: str, dataset: str, horizon: int, method: str) -> float | None:
    return dict(zip(METHODS, MSE.get((base, dataset, horizon), ()), strict=False)).get(method)


def published_gain(base: str, dataset: str, horizon: int, method: str) -> float | None:
    if (mse := published_mse(base, dataset, horizon, method)) is not None:
        return 100 * (1 - mse / MSE[base, dataset, horizon][0])
    return DBCM_GAIN_ON_OLS.get(dataset, {}).get(horizon) if (base, method) == ("ols", "dbcm") else None
