package config

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"
	"unicode/utf16"
)

const sample = `name: n1
data_dir: /var/lib/flotilla
client:
  listen: 127.0.0.1:2479 # a comment
peer:
  listen: 127.0.0.1:2480
cluster:
  seeds: [127.0.0.1:2380, 127.0.0.1:2480]
ranges:
  replicas: 5
  split_size: 64MB
history:
  retention: 90m
log:
  level: warn
`

func writeFile(t testing.TB, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "flotilla.yaml")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func mustLoad(t *testing.T, path string) Config {
	t.Helper()
	c, err := Load(path)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func utf16LE(text string) string {
	var encoded []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		encoded = append(encoded, byte(unit), byte(unit>>8))
	}
	return string(encoded)
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	want := Default()
	want.Name, want.DataDir = "n1", "/var/lib/flotilla"
	want.Client = Listener{Listen: "127.0.0.1:2479", Advertise: "127.0.0.1:2479"}
	want.Peer = Listener{Listen: "127.0.0.1:2480", Advertise: "127.0.0.1:2480"}
	want.Cluster.Seeds = []string{"127.0.0.1:2380", "127.0.0.1:2480"}
	want.Ranges.Replicas, want.Ranges.SplitSize = 5, 64_000_000
	want.History.Retention = 90 * time.Minute
	want.Log.Level = slog.LevelWarn

	for name, content := range map[string]string{
		"plain":         sample,
		"CRLF":          strings.ReplaceAll(sample, "\n", "\r\n"),
		"BOM":           "\ufeff" + sample,
		"UTF-16":        utf16LE(sample),
		"letter case":   strings.NewReplacer("ranges", "Ranges", "name", "NAME", "warn", "WARN", "MB", "mb").Replace(sample),
		"spaced units":  strings.NewReplacer("64MB", "64 MB", "90m", "1h 30m").Replace(sample),
		"quoted count":  strings.Replace(sample, "replicas: 5", `replicas: "5"`, 1),
		"dotted key":    strings.Replace(sample, "log:\n  level", "log.level", 1),
		"comma list":    strings.NewReplacer("[", "", "]", "").Replace(sample),
		"alias":         strings.NewReplacer("listen: 127.0.0.1:2480", "listen: &me 127.0.0.1:2480", "127.0.0.1:2480]", "*me]").Replace(sample),
		"two documents": "---\n" + strings.Replace(sample, "ranges:", "---\nranges:", 1) + "---\n",
		"empty section": sample + "repair:\n  # rate: 1MiB\n",
	} {
		if got := mustLoad(t, writeFile(t, content)); !reflect.DeepEqual(got, want) {
			t.Errorf("%s:\n got %+v\nwant %+v", name, got, want)
		}
	}
}

func TestDefaultsAreALoneNodeOnLoopback(t *testing.T) {
	for _, path := range []string{"", writeFile(t, ""), writeFile(t, "# nothing\n")} {
		c := mustLoad(t, path)
		if c.Client.URL() != "http://127.0.0.1:2379" || c.Peer.Listen != "127.0.0.1:2380" || c.Name != c.Peer.Listen || c.Cluster.Seeds != nil {
			t.Errorf("Load(%q) = %+v", path, c)
		}
	}
}

func TestMistakesNameTheFileKeyAndExpectation(t *testing.T) {
	for content, want := range map[string]string{
		"nmae: n1":                             `line 1: unknown key "nmae"; expected one of name, data_dir`,
		"ranges:\n  replica:":                  `line 2: unknown key "ranges.replica"; expected one of ranges.replicas,`,
		"tls: {}":                              `unknown key "tls"`,
		"name: a\nName: b":                     "line 2: name: expected once, but already set on line 1",
		"ranges: 3":                            "expected `key: value` lines for ranges.replicas",
		"ranges:\n  replicas: -1":              `line 2: ranges.replicas: expected a whole number from 1 to 9, got "-1"`,
		"ranges.replicas: 2.5":                 "ranges.replicas: expected a whole number",
		"ranges.replicas: true":                "ranges.replicas: expected a whole number",
		"ranges.replicas: [3]":                 "ranges.replicas: expected a whole number",
		"ranges.dead_after: 5":                 "ranges.dead_after: expected a duration",
		"history.retention: -1h":               "history.retention: expected 0, or a duration",
		"ranges.split_size: big":               "ranges.split_size: expected a size",
		"ranges.split_size: 512":               "ranges.split_size: expected a size",
		"ranges.split_size: 1,5GB":             "ranges.split_size: expected a size",
		"ranges.split_size: 9EiB":              "ranges.split_size: expected a size",
		"data_dir:":                            "data_dir: expected a path",
		"data_dir: ~/data":                     "data_dir: expected a path",
		"client.listen: http://localhost:1":    "client.listen: expected host:port",
		"client.listen: 2379":                  "client.listen: expected host:port",
		"client.listen: localhost:70000":       "client.listen: expected host:port",
		"client.listen: 127.0.0.1:2380":        "peer.listen: expected another address",
		"cluster.seeds: [a:1, A:1]":            "cluster.seeds: expected a list of up to 256 different",
		"cluster.seeds: [0.0.0.0:1]":           "cluster.seeds: expected a list",
		"cluster.seeds: [127.0.0.1:2379]":      "cluster.seeds: expected peer addresses",
		"peer.listen: :2380":                   "peer.advertise: expected",
		"peer.listen: 10.0.0.1:2380":           "set peer.tls.cert, key and ca",
		"client.listen: 0.0.0.0:2379":          "set client.tls.cert, key and ca",
		"client.listen: db.example:2379":       "`insecure: true`",
		"peer.tls: {cert: a, key: b}":          "peer.tls: expected all of cert, key and ca",
		"client.tls: {ca: a}":                  "client.tls: expected both cert and key",
		"metrics.pprof: true":                  "metrics.listen: expected an address",
		"log.level: loud":                      "log.level: expected debug, info, warn or error",
		"log:\n\tlevel: info":                  "indented with spaces",
		"log: &a {level: *a}":                  "log.level: expected",
		"#" + strings.Repeat("x", maxFileSize): "at most 256KiB",
	} {
		path := writeFile(t, content)
		_, err := Load(path)
		if err == nil || !strings.HasPrefix(err.Error(), path+": ") || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q: got %v, want the path and %q", content, err, want)
		}
	}
}

func TestTextIsKeptAsTyped(t *testing.T) {
	c := mustLoad(t, writeFile(t, "name: 007\nzone: 1.10\n"))
	if c.Name != "007" || c.Zone != "1.10" {
		t.Errorf("name %q, zone %q", c.Name, c.Zone)
	}
}

func TestWildcardClientPortIsAdvertisedOnThePeerHost(t *testing.T) {
	c := mustLoad(t, writeFile(t, "insecure: true\nclient.listen: :1\npeer: {listen: ':2', advertise: 'DB1:2'}"))
	if c.Client.Advertise != "db1:1" {
		t.Errorf("client.advertise = %q", c.Client.Advertise)
	}
}

func TestPathsInTheFileAreRelativeToIt(t *testing.T) {
	t.Setenv("FLOTILLA_CLIENT_TLS_KEY", "node.key")
	path := writeFile(t, "data_dir: data\nclient.tls.cert: /node.crt")
	c := mustLoad(t, path)
	if c.DataDir != filepath.Join(filepath.Dir(path), "data") || c.Client.TLS != (TLS{Cert: "/node.crt", Key: "node.key"}) {
		t.Errorf("got %+v", c)
	}
}

func TestEnvironmentWinsOverTheFile(t *testing.T) {
	t.Setenv("FLOTILLA_RANGES_REPLICAS", "7")
	t.Setenv("FLOTILLA_CLUSTER_SEEDS", "a:1, b:2")
	t.Setenv("FLOTILLA_NAME", "")
	c := mustLoad(t, writeFile(t, sample))
	if c.Ranges.Replicas != 7 || !reflect.DeepEqual(c.Cluster.Seeds, []string{"a:1", "b:2"}) || c.Name != "n1" {
		t.Errorf("got %+v", c)
	}
}

func TestEveryKeyHasAVariableAndIsDocumented(t *testing.T) {
	manual, err := os.ReadFile("../docs/configuration.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, k := range new(Config).keys() {
		t.Run(k.name, func(t *testing.T) {
			t.Setenv(k.variable(), "bad\x01value")
			if _, err := Load(""); err == nil || !strings.HasPrefix(err.Error(), k.variable()+": "+k.name+": expected") {
				t.Errorf("got %v", err)
			}
			if !strings.Contains(string(manual), "| `"+k.name+"` |") {
				t.Error("not in docs/configuration.md")
			}
		})
	}
}

func TestUnknownVariables(t *testing.T) {
	keys := new(Config).keys()
	kubernetes := []string{
		"FLOTILLA_SERVICE_HOST=10.0.0.1", "FLOTILLA_SERVICE_PORT=2379", "FLOTILLA_SERVICE_PORT_CLIENT=2379",
		"FLOTILLA_PORT=tcp://10.0.0.1:2379", "FLOTILLA_PORT_2379_TCP=tcp://10.0.0.1:2379",
		"FLOTILLA_PORT_2379_TCP_ADDR=10.0.0.1", "FLOTILLA_CLIENT_PORT=tcp://10.0.0.1:2379", "FLOTILLA_PEER_SERVICE_HOST=10.0.0.1",
	}
	if err := checkVariables(keys, kubernetes); err != nil {
		t.Error(err)
	}
	for _, mistake := range []string{"FLOTILLA_DATADIR=/data", "FLOTILLA_CLIENT_PORT=2379"} {
		if checkVariables(keys, []string{mistake}) == nil {
			t.Errorf("%s was accepted", mistake)
		}
	}
}

func FuzzLoad(f *testing.F) {
	f.Add(sample)
	f.Add("cluster: &a {seeds: [*a]}\n---\n? [a]\n: b")
	f.Fuzz(func(t *testing.T, content string) {
		c, err := Load(writeFile(t, content))
		if err == nil && (c.Name == "" || c.DataDir == "" || c.Ranges.Replicas < 0 || isWildcard(c.Peer.Advertise)) {
			t.Errorf("accepted %+v", c)
		}
	})
}

func TestSeedsInOneStringAreLimitedToo(t *testing.T) {
	seeds := "a:1"
	for port := range maxListLength {
		seeds += fmt.Sprint(",a:", port+2)
	}
	if _, err := Load(writeFile(t, "cluster.seeds: "+seeds)); err == nil || !strings.Contains(err.Error(), "up to 256") {
		t.Errorf("got %v, want the limit", err)
	}
}
