FROM python:3.13-slim
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[all]" \
    && useradd --create-home toolpost
USER toolpost
WORKDIR /home/toolpost
EXPOSE 8000
ENTRYPOINT ["toolpost"]
CMD ["serve", "/app/toolpost.toml", "--host", "0.0.0.0"]
