# For kind: the conda-forge build of MinIO that the other tests use.
FROM mambaorg/micromamba:2 AS download
RUN micromamba create --yes --prefix /tmp/minio --channel conda-forge minio-server

FROM busybox:1.37
COPY --from=download /tmp/minio/bin/minio /bin/minio
