"""The built-in workloads, by name. Each loads on first use."""

BUILT_IN = {
    "stats": "headrace.workloads.general.stats:Stats",
    "convolve": "headrace.workloads.general.convolve:Convolve",
    "rmsd": "headrace.workloads.molecular.rmsd:Rmsd",
    "rg": "headrace.workloads.molecular.rg:Rg",
    "rmsf": "headrace.workloads.molecular.rmsf:Rmsf",
    "rdf": "headrace.workloads.molecular.rdf:Rdf",
    "tanimoto": "headrace.workloads.molecular.tanimoto:Tanimoto",
    "ndvi": "headrace.workloads.ecology.ndvi:Ndvi",
    "composite": "headrace.workloads.ecology.composite:Composite",
    "trend": "headrace.workloads.ecology.trend:Trend",
    "bioclim": "headrace.workloads.ecology.bioclim:Bioclim",
    "focal": "headrace.workloads.ecology.focal:Focal",
    "zonal": "headrace.workloads.ecology.zonal:Zonal",
    "predict": "headrace.workloads.models.predict:Predict",
}
