FROM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -o /out/flotilla ./cmd/flotilla && mkdir /out/data

FROM scratch
COPY --from=build /out/flotilla /usr/local/bin/flotilla
COPY --from=build --chown=65532:65532 /out/data /var/lib/flotilla
USER 65532:65532
ENV FLOTILLA_DATA_DIR=/var/lib/flotilla
VOLUME /var/lib/flotilla
EXPOSE 2379 2380
ENTRYPOINT ["/usr/local/bin/flotilla"]
CMD ["serve"]
