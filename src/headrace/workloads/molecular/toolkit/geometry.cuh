// Vectors and periodic boxes, in float64. A box's rows are its vectors, in Å.

struct Vector {
    double x, y, z;
};

__device__ Vector operator+(Vector a, Vector b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
__device__ Vector operator-(Vector a, Vector b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
__device__ Vector operator*(double k, Vector a) { return {k * a.x, k * a.y, k * a.z}; }
__device__ double dot(Vector a, Vector b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
__device__ Vector absolute(Vector a) { return {fabs(a.x), fabs(a.y), fabs(a.z)}; }
__device__ Vector cross(Vector a, Vector b) {
    return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}

struct Box {
    Vector a, b, c;

    __device__ double signed_volume() const { return dot(a, cross(b, c)); }
    __device__ Vector cartesian(Vector f) const { return f.x * a + f.y * b + f.z * c; }
    __device__ Vector fractional(Vector p) const {
        return (1 / signed_volume()) * Vector{dot(p, cross(b, c)), dot(p, cross(c, a)), dot(p, cross(a, b))};
    }
    __device__ double extent() const {
        const Vector span = absolute(a) + absolute(b) + absolute(c);
        return fmax(span.x, fmax(span.y, span.z));
    }
};
