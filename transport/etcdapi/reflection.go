package etcdapi

import (
	"path"
	"strings"
	"sync"

	"google.golang.org/grpc/reflection"
	reflectionv1 "google.golang.org/grpc/reflection/grpc_reflection_v1"
	reflectionv1alpha "google.golang.org/grpc/reflection/grpc_reflection_v1alpha"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
)

func registerReflection(server grpcServer) {
	options := reflection.ServerOptions{
		Services:           server,
		DescriptorResolver: schema(sync.OnceValues(linkSchema)),
	}
	reflectionv1.RegisterServerReflectionServer(server, reflection.NewServerV1(options))
	reflectionv1alpha.RegisterServerReflectionServer(server, reflection.NewServer(options))
}

// schema resolves descriptors, and is built at its first use.
type schema func() (*protoregistry.Files, error)

func (s schema) FindFileByPath(name string) (protoreflect.FileDescriptor, error) {
	files, err := s()
	if err != nil {
		return nil, err
	}
	return files.FindFileByPath(name)
}

func (s schema) FindDescriptorByName(name protoreflect.FullName) (protoreflect.Descriptor, error) {
	files, err := s()
	if err != nil {
		return nil, err
	}
	return files.FindDescriptorByName(name)
}

// linkSchema copies the program's descriptors with their imports corrected.
// etcd's files import each other by path but register by base name, so a
// client could not resolve them as they are.
func linkSchema() (*protoregistry.Files, error) {
	var set descriptorpb.FileDescriptorSet
	for linked := range protoregistry.GlobalFiles.RangeFiles {
		file := protodesc.ToFileDescriptorProto(linked)
		for i, imported := range file.Dependency {
			if strings.HasPrefix(imported, "etcd/api/") {
				file.Dependency[i] = path.Base(imported)
			}
		}
		set.File = append(set.File, file)
	}
	return protodesc.FileOptions{AllowUnresolvable: true}.NewFiles(&set)
}
