// Protogen turns the .proto files under wire into Go, next to them.
// Its one argument is the repository's root.
//
// It stands in for protoc. Imports of etcd's and Raft's schemas are taken from
// the Go packages linked in here, under the names those packages register
// ("rpc.proto", "kv.proto", "auth.proto", "raft.proto"), so they resolve in
// the product too. The project's own files are named "flotilla/NAME.proto",
// because two files of one name in a process are a panic at start-up.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"

	"github.com/bufbuild/protocompile"
	_ "go.etcd.io/etcd/api/v3/etcdserverpb"
	_ "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/pluginpb"
)

const namePrefix = "flotilla/"

// schemaDir is the folder whose files are imported as namePrefix + their path.
type schemaDir string

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: protogen REPOSITORY")
	}
	if err := schemaDir(filepath.Join(os.Args[1], "wire")).generateAll(); err != nil {
		log.Fatal(err)
	}
}

// generateAll goes on after a broken file, so that one run reports them all.
func (d schemaDir) generateAll() error {
	var failures []error
	err := fs.WalkDir(os.DirFS(string(d)), ".", func(name string, _ fs.DirEntry, err error) error {
		if path.Ext(name) == ".proto" {
			failures = append(failures, d.generate(namePrefix+name))
		}
		return err
	})
	return errors.Join(append(failures, err)...)
}

func (d schemaDir) path(name string) string {
	return filepath.Join(string(d), strings.TrimPrefix(name, namePrefix))
}

// FindFileByPath implements protocompile.Resolver.
func (d schemaDir) FindFileByPath(name string) (protocompile.SearchResult, error) {
	if strings.HasPrefix(name, namePrefix) {
		source, err := os.ReadFile(d.path(name))
		return protocompile.SearchResult{Source: bytes.NewReader(source)}, err
	}
	linked, err := protoregistry.GlobalFiles.FindFileByPath(name)
	if err != nil {
		return protocompile.SearchResult{}, fmt.Errorf("import %q: %w", name, err)
	}
	file := protodesc.ToFileDescriptorProto(linked)
	for i, dependency := range file.Dependency {
		// etcd's files import each other by path but register by base name.
		if strings.HasPrefix(dependency, "etcd/api/") {
			file.Dependency[i] = path.Base(dependency)
		}
	}
	return protocompile.SearchResult{Proto: file}, nil
}

func (d schemaDir) generate(name string) error {
	compiler := protocompile.Compiler{
		Resolver:       protocompile.WithStandardImports(d),
		SourceInfoMode: protocompile.SourceInfoStandard,
	}
	compiled, err := compiler.Compile(context.Background(), name)
	if err != nil {
		return err
	}
	request := &pluginpb.CodeGeneratorRequest{
		FileToGenerate: []string{name},
		Parameter:      proto.String("paths=source_relative"),
	}
	addWithImports(request, compiled[0], map[string]bool{})
	for _, plugin := range []string{"protoc-gen-go", "protoc-gen-go-grpc"} {
		outputs, err := runPlugin(plugin, request)
		if err != nil {
			return fmt.Errorf("%s: %s: %w", name, plugin, err)
		}
		for _, output := range outputs {
			if err := writeIfChanged(d.path(output.GetName()), []byte(output.GetContent())); err != nil {
				return err
			}
		}
	}
	return nil
}

// addWithImports lists each file once, after its imports, as plugins expect.
func addWithImports(request *pluginpb.CodeGeneratorRequest, file protoreflect.FileDescriptor, added map[string]bool) {
	if added[file.Path()] {
		return
	}
	added[file.Path()] = true
	for i := range file.Imports().Len() {
		addWithImports(request, file.Imports().Get(i), added)
	}
	request.ProtoFile = append(request.ProtoFile, protodesc.ToFileDescriptorProto(file))
}

func runPlugin(tool string, request *pluginpb.CodeGeneratorRequest) ([]*pluginpb.CodeGeneratorResponse_File, error) {
	input, err := proto.Marshal(request)
	if err != nil {
		return nil, err
	}
	cmd := exec.Command("go", "tool", tool)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(input), os.Stderr
	output, err := cmd.Output()
	if err != nil {
		return nil, err
	}
	var response pluginpb.CodeGeneratorResponse
	if err := proto.Unmarshal(output, &response); err != nil {
		return nil, err
	}
	if response.Error != nil {
		return nil, errors.New(response.GetError())
	}
	return response.File, nil
}

func writeIfChanged(name string, content []byte) error {
	if old, err := os.ReadFile(name); err == nil && bytes.Equal(old, content) {
		return nil
	}
	return os.WriteFile(name, content, 0o644)
}
